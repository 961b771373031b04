"""The target as the author of its drafter's training data."""

from collections import Counter
from collections.abc import Sequence

from draftsmith.data.chat import ChatFormat
from draftsmith.data.rows import Example, Message, Row
from draftsmith.decode.sequence import Request, fits
from draftsmith.decode.settings import Sampling
from draftsmith.distill.jobs import Job
from draftsmith.distill.steering import UNSTEERED, choose_opening
from draftsmith.distill.store import Entry, Store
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
        if not (written := (yield from self._complete(request))):
            return None
        if not (text := self._text(written[1].tokens[len(template) :]).strip()):
            self.skipped["empty self-written prompt"] += 1
            return None
        return Row(messages=({"role": "user", "content": text},), origin=f"self-written prompt {index}")

    def answer(self, row: Row) -> Job[list[Entry]]:
        """The target's answer to each turn of `row`, each after its own earlier ones."""
        entries: list[Entry] = []
        if not row.messages:
            yield from self._answer_turn(self.chat.first_prompt(row), entries)
            return entries
        history: list[Message] = []
        for _ in turns_to_answer(row.messages, history):
            if (text := (yield from self._answer_turn(self.chat.row_prompt(row, history), entries))) is None:
                break
            history.append({"role": "assistant", "content": text})
        return entries

    def copy(self, row: Row) -> list[Entry]:
        """The row's own answers, as they are."""
        entries = []
        examples = self.chat.examples(row)
        for whole in examples:
            example = Example(whole.tokens[: self.max_length], whole.mask[: self.max_length])
            if any(example.mask[1:]):
                key = digest(example.tokens, example.mask)
                if self.store.find(key) is None:
                    self.store.save(key, example)
                entries.append(Entry(key, len(example.tokens)))
        if not entries:
            self.skipped["no answer within data.max_length" if examples else "no answer"] += 1
        return entries

    def _answer_turn(self, prompt: list[int], entries: list[Entry]) -> Job[str | None]:
        if len(prompt) >= self.max_length or not fits(prompt, self.target):
            self.skipped[f"prompt of {self.max_length:,} tokens or more"] += 1
            return None
        length = min(self.sampling.max_new_tokens, self.max_length - len(prompt))
        seed = 0 if self.sampling.greedy else int(digest(self.sampling.seed, prompt), 16)
        sampling = self.sampling.model_copy(update={"max_new_tokens": length, "seed": seed})
        request = Request(prompt, sampling, keep_features=self.store.keeps_features)
        if not (written := (yield from self._complete(request, is_answer=True))):
            return None
        key, example = written
        entries.append(Entry(key, len(example.tokens)))
        return self._text(example.tokens[len(prompt) :])

    def _complete(self, request: Request, is_answer: bool = False) -> Job[tuple[str, Example] | None]:
        # Settings at their defaults are left out, so that one which a later release adds leaves the keys as they are.
        settings = request.sampling.model_dump(exclude_defaults=True) | {
            "max_new_tokens": request.sampling.max_new_tokens
        }
        key = digest(request.prompt, settings, sorted(request.stop_ids | self.target.eos_ids))
        if (example := self.store.find(key)) is None:
            generation = yield request
            if generation.error:
                self.skipped[generation.error.rstrip(".")] += 1
                return None
            mask = (False,) * len(request.prompt) + (True,) * len(generation.new_tokens)
            example = Example(tuple(generation.tokens), mask)
            if is_answer and request.keep_features:
                self.store.save_features(example, self.taps, Features.join(generation.features))
            self.store.save(key, example)
        return key, example

    def _text(self, tokens: Sequence[int]) -> str:
        return self.target.tokenizer.decode(tokens, skip_special_tokens=True)
