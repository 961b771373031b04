"""The target as the author of its drafter's training data."""

from collections import Counter
from collections.abc import Sequence

from draftsmith.data.chat import ChatFormat
from draftsmith.data.rows import NO_TURNS, Example, Message, Row
from draftsmith.decode.sequence import Request, fits
from draftsmith.decode.settings import Sampling
from draftsmith.distill.jobs import Job
from draftsmith.distill.steering import UNSTEERED, choose_opening
from draftsmith.distill.store import Store
from draftsmith.distill.turns import turns_to_answer
from draftsmith.models.identity import digest
from draftsmith.models.model import Features

_OPENING_TOKENS = 24  # a chat model writes a whole question, and a base model only the opening of a document


class Author:
    """Makes jobs that write prompts and answers. What the store already has is not written again."""

    def __init__(
        self,
        store: Store,
        chat: ChatFormat,
        sampling: Sampling,
        max_length: int,
        taps: Sequence[int] = (),
        steered: bool = False,
    ) -> None:
        self.steered = steered and chat.is_chat
        self.store, self.target, self.chat, self.taps = store, store.target, chat, taps
        self.sampling = Sampling.resolve(sampling.model_dump(exclude_unset=True), self.target.generation_config)
        self.max_length = min(max_length, self.target.lm.context_length or max_length)
        self.skipped: Counter[str] = Counter()

    def invent(self, purpose: str, index: int) -> Job[Row | None]:
        """Sample from the chat template cut off where the user's text begins (Magpie, arXiv 2406.08464)."""
        seed = int(digest(self.sampling.seed, purpose, index), 16)
        words, length = choose_opening(seed) if self.steered else ("", UNSTEERED.tokens)
        template, closing = self.chat.user_opening(), self.chat.user_closing()
        opening = template + self.target.tokenizer.encode(words, add_special_tokens=False)
        if len(opening) >= self.max_length // 2:
            opening = template
        length = min(length if self.chat.is_chat else _OPENING_TOKENS, max(1, (self.max_length - len(opening)) // 2))
        sampling = Sampling(max_new_tokens=length, temperature=1.0, top_p=0.95, seed=seed)
        # The features are kept so that the answer can take over the prompt from the KV cache.
        request = Request(opening, sampling, frozenset(() if closing is None else [closing]), self.store.keeps_features)
        written, _ = yield from self._complete(request)
        if not written:
            return None
        if not (text := self._text([*opening[len(template) :], *written]).strip()):
            self.skipped["empty self-written prompt"] += 1
            return None
        return Row(messages=({"role": "user", "content": text},), origin=f"self-written prompt {index}")

    def answer(self, row: Row) -> Job[list[Example]]:
        """The target's answer to each turn of `row`, each after its own earlier ones.

        Wherever the template keeps its history, the next prompt extends the very tokens that the target has read and
        written. The conversation is then one example, in which each answer follows the context that it was written in.
        """
        examples: list[Example] = []
        features: list[Features] = []  # of the last example, if its last answer was not in the cache
        history: list[Message] = []
        answered = 0  # the last answer's place in the history
        for _ in turns_to_answer(row.messages, history) if row.messages else [None]:
            prompt = self.chat.row_prompt(row, history) if row.messages else self.chat.first_prompt(row)
            earlier = NO_TURNS
            if examples and (bridge := self._bridge(row, history, answered, examples[-1])) is not None:
                earlier, prompt = examples[-1], bridge
            if not (request := self._request([*earlier.tokens, *prompt])):
                break
            if earlier is NO_TURNS:
                self._keep(examples, features)
            features = []  # each answer brings those of its whole example
            answer, features = yield from self._complete(request)
            if not answer:
                break
            if earlier is not NO_TURNS:
                examples.pop()
            examples.append(earlier.with_turn(prompt, answer))
            answered = len(history)
            history.append({"role": "assistant", "content": self._text(answer)})
        self._keep(examples, features)
        return examples

    def copy(self, row: Row) -> list[Example]:
        """The row's own answers, as they are."""
        whole = self.chat.examples(row)
        cut = [Example(each.tokens[: self.max_length], each.mask[: self.max_length]) for each in whole]
        if not (examples := [example for example in cut if any(example.mask[1:])]):
            self.skipped["no answer within data.max_length" if whole else "no answer"] += 1
        return examples

    def _bridge(self, row: Row, history: list[Message], answered: int, example: Example) -> list[int] | None:
        last = example.tokens[-1]
        return self.chat.bridge(history, row.tools, answered, last if last in self.target.eos_ids else None)

    def _request(self, prompt: list[int]) -> Request | None:
        if len(prompt) >= self.max_length or not fits(prompt, self.target):
            self.skipped[f"prompt of {self.max_length:,} tokens or more"] += 1
            return None
        length = min(self.sampling.max_new_tokens, self.max_length - len(prompt))
        seed = 0 if self.sampling.greedy else int(digest(self.sampling.seed, prompt), 16)
        sampling = self.sampling.model_copy(update={"max_new_tokens": length, "seed": seed})
        return Request(prompt, sampling, keep_features=self.store.keeps_features)

    def _complete(self, request: Request) -> Job[tuple[list[int], list[Features]]]:
        """The new tokens, or none if it fails, and the whole sequence's features if they were computed and kept."""
        # Settings at their defaults are left out, so that one which a later release adds leaves the keys as they are.
        settings = request.sampling.model_dump(exclude_defaults=True) | {
            "max_new_tokens": request.sampling.max_new_tokens
        }
        key = digest(request.prompt, settings, sorted(request.stop_ids | self.target.eos_ids))
        if (tokens := self.store.find(key)) is not None:
            return tokens, []
        generation = yield request
        if generation.error:
            self.skipped[generation.error.rstrip(".")] += 1
            return [], []
        self.store.save(key, generation.new_tokens)
        return generation.new_tokens, generation.features

    def _keep(self, examples: list[Example], features: list[Features]) -> None:
        if features:
            self.store.save_features(examples[-1], self.taps, Features.join(features))

    def _text(self, tokens: Sequence[int]) -> str:
        return self.target.tokenizer.decode(tokens, skip_special_tokens=True)
