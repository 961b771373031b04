"""A conversation's examples, built turn by turn, so that each answer follows the prompt that a server would build."""

from collections.abc import Sequence
from functools import partial

from draftsmith.data.chat.answers import answer_text
from draftsmith.data.chat.template import ChatTemplate, TemplateRefusal
from draftsmith.data.counts import Counts
from draftsmith.data.readers.encoding import Encoder
from draftsmith.data.rows import Example, Message, Row, is_cut_off

_SHORT = 16  # messages, up to which every prompt is rendered whole


class Turns:
    """A turn joins the example before it if its prompt's text continues that example's. It does not where the template
    rewrites history, by dropping earlier reasoning for instance.

    The tokens that a model writes are often not those that its text is encoded as, and they are kept. Where all answers
    are copied, the tokens must be `exact` too: those of the prompt when it is encoded whole.
    """

    def __init__(self, template: ChatTemplate, encode: Encoder, row: Row, exact: bool = False) -> None:
        self.template, self.encode, self.exact = template, encode, exact
        self.render = partial(template.render, tools=row.tools, args=row.template_args)
        self.counts = Counts()
        self.tokens: list[int] = []  # of the example in progress
        self._mask: list[bool] = []
        self._texts: list[str] = []  # what they spell: the prompts' and the answers' by turns
        self._split_a_token = False  # whether one would span a prompt and its answer, if they were encoded together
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
        """Add the very tokens that the target wrote."""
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
        """Add every answer. With `nearby`, what lies between two is read from a rendering of those turns alone, which
        keeps the time linear. Returns whether that gave what a rendering of the whole does.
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
        """Add what a prompt has beyond the text so far, if it does continue that."""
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
    """With the row's own answers."""
    try:
        if (turns := Turns(template, encode, row, exact=True)).copy_all(row.messages, nearby=True):
            return turns
    except TemplateRefusal:  # perhaps only of turns that were taken out of their conversation
        template.render(row.messages, row.tools, row.template_args, ask=False)
    (turns := Turns(template, encode, row, exact=True)).copy_all(row.messages, nearby=False)
    return turns


def first_question(messages: Sequence[Message]) -> int:
    return next(index for index, message in enumerate(messages) if message["role"] == "user")


def answer_turns(messages: Sequence[Message]) -> list[int]:
    """Those to learn from. One that was cut off ends its conversation."""
    turns = []
    for turn in range(first_question(messages) + 1, len(messages)):
        if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0:
            turns.append(turn)
            if is_cut_off(messages[turn]):
                break
    return turns


def _nearby(messages: Sequence[Message], turn: int) -> list[Message]:
    """A short conversation that ends as `messages[:turn]` does: its opening, and what the answer at `turn` is to."""
    first, start = first_question(messages), turn
    while start > first and messages[start - 1]["role"] != "assistant":
        start -= 1
    cause = [messages[first], messages[start - 1]] if messages[start]["role"] != "user" else []
    return [*messages[:first], *cause, *messages[start:turn]]
