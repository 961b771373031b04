"""The target writes its drafter's training data."""

from collections.abc import Sequence

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.chat.turns import Turns, answer_turns
from draftsmith.data.counts import Counts
from draftsmith.data.images.tokens import has_images
from draftsmith.data.limits import TemplateRefusal, why_unreadable
from draftsmith.data.rows import CUT_OFF, NO_TURNS, Example, Message, Row
from draftsmith.decode.sequence import Request
from draftsmith.distill.jobs import Job
from draftsmith.distill.steering import UNSTEERED, choose_opening
from draftsmith.distill.store import Store
from draftsmith.distill.turns import turns_to_answer
from draftsmith.models.loading.identity import digest
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling

# A base model writes only this many tokens to open a document, whereas a chat model writes a whole question.
_OPENING_TOKENS = 24


class DataGenerator:
    """Makes the jobs that write prompts and answers. Anything that is already in the store is not written again."""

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
        self.counts = Counts()

    def invent(self, purpose: str, index: int) -> Job[Row | None]:
        """Make the target write a prompt (Magpie, arXiv 2406.08464).

        It samples from the chat template, cut off at the point where the user's text begins.
        """
        seed = int(digest(self.sampling.seed, purpose, index), 16)
        words, length = choose_opening(seed) if self.steered else ("", UNSTEERED.tokens)
        template, closing = self.chat.user_opening(), self.chat.user_closing()
        opening = template + self.target.tokenizer.encode(words, add_special_tokens=False)
        if len(opening) >= self.max_length // 2:
            opening = template
        length = min(length if self.chat.is_chat else _OPENING_TOKENS, max(1, (self.max_length - len(opening)) // 2))
        sampling = Sampling(max_new_tokens=length, temperature=1.0, top_p=0.95, seed=seed)
        # The features are kept so that the answer can reuse the prompt's entries in the KV cache.
        request = Request(opening, sampling, frozenset(() if closing is None else [closing]), self.store.keeps_features)
        written, _ = yield from self._complete(request)
        if not written:
            return None
        if not (
            text := self.target.tokenizer.decode(
                [*opening[len(template) :], *written], skip_special_tokens=True
            ).strip()
        ):
            self.counts.skip("empty self-written prompt")
            return None
        return Row(messages=({"role": "user", "content": text},), origin=f"self-written prompt {index}")

    def answer(self, row: Row, keeps_calls: bool = True) -> Job[list[Example]]:
        """Make the target answer each turn of `row`, with its own earlier answers as the history.

        If the template leaves earlier turns unchanged, the next prompt extends exactly the tokens that the target has
        read and written. The conversation is then one example, in which each answer follows the context that it was
        written in. With `keeps_calls`, the row's own tool calls are supervised too, since they must stay in the
        conversation for their results anyway.
        """
        if not row.messages:
            prompt = self.chat.first_prompt(row)
            answer, features, _ = yield from self._write(prompt)
            examples = [NO_TURNS.with_turn(prompt, answer)] if answer else []
            self._keep(examples, [*prompt, *answer], features)
            return examples
        turns = self.chat.turns(row)
        try:
            yield from self._converse(row, turns, keeps_calls)
        except TemplateRefusal as refusal:
            self.counts.skip(refusal.reason)
            return []
        self.counts += Counts(dropped=turns.counts.dropped + self.chat.unprinted(row))
        return self._readable(self._within_length(turns.examples()))

    def copy(self, row: Row) -> list[Example]:
        """Make examples from the row's own answers, unchanged."""
        whole, counts = self.chat.examples(row)
        self.counts += counts
        if not ((examples := self._within_length(whole)) or counts.skipped):
            answered = not row.messages or answer_turns(row.messages)
            self.counts.skip("no answer within data.max_length" if answered else "no answer")
        return self._readable(examples)

    def _converse(self, row: Row, turns: Turns, keeps_calls: bool) -> Job[None]:
        history: list[Message] = []
        done = 0  # This many messages of the history are already in `turns`.
        # These are the tokens and features through the last answer. Each answer brings the features of its whole
        # sequence.
        written: tuple[list[int], list[Features]] = [], []
        for _ in turns_to_answer(row.messages, history):
            for turn in (turn for turn in answer_turns(history) if keeps_calls and turn >= done and not turns.is_full):
                turns.copy(history[:turn], turns.ask(history[:turn]), history[turn])
            turns.ask(history)
            if (prompt := turns.tokens[:])[: len(written[0])] != written[0]:
                self._keep(turns.examples(), *written)
            if len(prompt) < self.max_length:
                written[1].clear()  # The next answer brings its own, and every waiting conversation would hold these.
            answer, features, is_cut = yield from self._write(prompt)
            if not answer:
                break
            turns.write(answer)
            written = prompt + answer, features
            history.append(self.chat.message(prompt, answer, row.tools) | (CUT_OFF if is_cut else {}))
            done = len(history)
        self._keep(turns.examples(), *written)

    def _write(self, prompt: list[int]) -> Job[tuple[list[int], list[Features], bool]]:
        """Return what `_complete` does, and whether the length limit cut off the answer."""
        if not (request := self._request(prompt)):
            return [], [], False
        answer, features = yield from self._complete(request)
        is_cut = len(answer) == request.sampling.max_new_tokens and answer[-1] not in self.target.eos_ids
        if answer:
            self.counts.add_answer(is_cut)
        return answer, features, is_cut

    def _within_length(self, examples: list[Example]) -> list[Example]:
        cut = (
            Example(example.tokens[:end], example.mask[:end]) for example in examples for end in [self._end(example)]
        )
        return [example for example in cut if any(example.mask[1:])]

    def _end(self, example: Example) -> int:
        """An example never ends inside an image, since an engine takes only whole ones. Its last answer ends it."""
        mask = example.mask[: self.max_length]
        return len(mask) - mask[::-1].index(True) if has_images(example.tokens) and True in mask else self.max_length

    def _readable(self, examples: list[Example]) -> list[Example]:
        return [example for example in examples if self._can_read(example.tokens)]

    def _can_read(self, tokens: Sequence[int]) -> bool:
        if reason := why_unreadable(tokens, self.target.lm.vocab_size):
            self.counts.skip(reason)
        return not reason

    def _request(self, prompt: list[int]) -> Request | None:
        if len(prompt) >= min(self.max_length, self.target.context_length or self.max_length):
            self.counts.skip(f"prompt of {self.max_length:,} tokens or more")
            return None
        if not self._can_read(prompt):
            return None
        length = min(self.sampling.max_new_tokens, self.max_length - len(prompt))
        seed = 0 if self.sampling.greedy else int(digest(self.sampling.seed, prompt), 16)
        sampling = self.sampling.model_copy(update={"max_new_tokens": length, "seed": seed})
        return Request(prompt, sampling, keep_features=self.store.keeps_features)

    def _complete(self, request: Request) -> Job[tuple[list[int], list[Features]]]:
        """Return the new tokens and the whole sequence's features.

        There are no tokens if generation fails, and no features unless they were computed and kept.
        """
        # Settings at their defaults are left out, so that a setting added by a later release does not change the cache
        # keys.
        settings = request.sampling.model_dump(exclude_defaults=True) | {
            "max_new_tokens": request.sampling.max_new_tokens
        }
        key = digest(request.prompt, settings, sorted(request.stop_ids | self.target.eos_ids))
        if (tokens := self.store.find(key)) is not None:
            return tokens, []
        generation = yield request
        if generation.error:
            self.counts.skip(generation.error)
            return [], []
        self.store.save(key, generation.new_tokens)
        return generation.new_tokens, generation.features

    def _keep(self, examples: list[Example], tokens: list[int], features: list[Features]) -> None:
        """Store the features of `tokens`, if those tokens are a whole example."""
        for example in examples if features else ():
            if example.tokens == tuple(tokens):
                self.store.save_features(example, self.taps, Features.join(features))
