"""A conversation's examples, built turn by turn, so that each answer follows the prompt that a server would build."""

from collections.abc import Sequence
from functools import partial

from draftsmith.data.chat.answers import answer_text
from draftsmith.data.chat.template import ChatTemplate
from draftsmith.data.counts import Counts
from draftsmith.data.limits import TemplateRefusal
from draftsmith.data.readers.encoding import Encoder
from draftsmith.data.rows import Example, Message, Row, images_in, is_cut_off

_SHORT = 16  # Up to this many messages, every prompt is rendered whole.


class Turns:
    """A turn extends the current example if its prompt's text continues that example's text. Otherwise it starts a new
    example, as happens when the template rewrites history by dropping earlier reasoning.

    The tokens that a model writes often differ from the encoding of their text, and they are kept as written. When all
    answers are copied from a dataset, `exact` also requires the tokens to equal those of the prompt encoded whole.
    """

    def __init__(self, template: ChatTemplate, encode: Encoder, row: Row, exact: bool = False) -> None:
        self.template, self.encode, self.exact = template, encode, exact
        self.render = partial(template.render, tools=row.tools, args=row.template_args)
        self.counts = Counts()
        self.tokens: list[int] = []  # the current example
        self._mask: list[bool] = []
        self._texts: list[str] = []  # the text of those tokens, alternating between prompts and answers
        self._split_a_token = False  # whether encoding a prompt and its answer together would merge tokens across them
        self._finished: list[Example] = []

    @property
    def is_full(self) -> bool:
        return bool(self.encode.longest and len(self.tokens) >= self.encode.longest)

    def examples(self) -> list[Example]:
        """A prompt that got no answer is left out."""
        end = len(self._mask) - self._mask[::-1].index(True) if True in self._mask else 0
        return self._finished + [Example(tuple(self.tokens[:end]), tuple(self._mask[:end]))] * bool(end)

    def ask(self, context: Sequence[Message]) -> str:
        """Add the prompt for `context`, and return its text."""
        asked, so_far = self.render(context, ask=True), "".join(self._texts)
        if not (so_far and self._continue(so_far, asked)):
            self._finished, self._split_a_token = self.examples(), False
            self.tokens = self.encode(asked) if self.template.is_chat else self.encode.document(asked)
            self._mask, self._texts = [False] * len(self.tokens), [asked]
        return asked

    def write(self, answer: list[int]) -> None:
        """Add an answer as the exact tokens that the target wrote."""
        self._add(self.encode.spell(self.tokens, answer), answer, supervised=True)

    def copy(self, context: Sequence[Message], asked: str, message: Message) -> None:
        """Add a message of the dataset."""
        text, dropped = answer_text(self.template, self.render, context, asked, message)
        tokens = self.encode.after("".join(self._texts[-2:]), text)
        self._split_a_token |= tokens is None
        self._add(text, self.encode(text) if tokens is None else tokens, supervised=True)
        self.counts.dropped.update(dropped)
        self.counts.add_answer(is_cut_off(message))

    def copy_all(self, messages: Sequence[Message], nearby: bool) -> bool:
        """Add every answer. With `nearby`, the text between two answers comes from rendering only the turns near them,
        which keeps the time linear. Returns whether the result agrees with a rendering of the whole conversation.
        """
        last: int | None = None
        for turn in answer_turns(messages):
            asked, context = None, messages
            if nearby and last is not None and last > _SHORT:
                context = _nearby(messages, last)
                so_far = self.render(context, ask=True) + self._texts[-1]
                context += messages[last:turn]
                if self._continue(so_far, text := self.render(context, ask=True)):
                    asked = text
                elif not self._agrees(messages[:last]):
                    return False
            if asked is None:
                asked = self.ask(context := messages[:turn])
            if self.is_full:
                self._texts.pop()
                break
            self.copy(context, asked, messages[turn])
            last = turn
        return not (nearby and self._texts and last and last > _SHORT) or self._agrees(messages[:last])

    def _agrees(self, context: Sequence[Message]) -> bool:
        return "".join(self._texts[:-1]) == self.render(context, ask=True)

    def _continue(self, so_far: str, asked: str) -> bool:
        """If the prompt `asked` continues the text `so_far`, add the new part. Returns whether it did."""
        if not asked.startswith(so_far) or (self.exact and self._split_a_token):
            return False
        if (tokens := self.encode.after(so_far, added := asked[len(so_far) :])) is not None:
            self._add(added, tokens, supervised=False)
        return tokens is not None

    def _add(self, text: str, tokens: list[int], supervised: bool) -> None:
        self.tokens += tokens
        self._mask += [supervised] * len(tokens)
        self._texts.append(text)


def copied(template: ChatTemplate, encode: Encoder, row: Row) -> Turns:
    """Build the turns of a row from its own answers."""
    try:  # Images are numbered from the start of what is rendered, so no earlier turn may be left out around them.
        if (turns := Turns(template, encode, row, exact=True)).copy_all(row.messages, not images_in(row.messages)):
            return turns
    except TemplateRefusal:  # Perhaps only the shortened conversation was refused. This raises if the whole one is.
        template.render(row.messages, row.tools, row.template_args, ask=False)
    (turns := Turns(template, encode, row, exact=True)).copy_all(row.messages, nearby=False)
    return turns


def first_question(messages: Sequence[Message]) -> int:
    return next(index for index, message in enumerate(messages) if message["role"] == "user")


def answer_turns(messages: Sequence[Message]) -> list[int]:
    """The indices of the answers to learn from. An answer that was cut off is the last."""
    turns = []
    for turn in range(first_question(messages) + 1, len(messages)):
        if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0:
            turns.append(turn)
            if is_cut_off(messages[turn]):
                break
    return turns


def _nearby(messages: Sequence[Message], turn: int) -> list[Message]:
    """A short conversation that ends like `messages[:turn]`: its opening, and the messages that `turn` answers."""
    first, start = first_question(messages), turn
    while start > first and messages[start - 1]["role"] != "assistant":
        start -= 1
    cause = [messages[first], messages[start - 1]] if messages[start]["role"] != "user" else []
    return [*messages[:first], *cause, *messages[start:turn]]
