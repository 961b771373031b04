"""The public decoder: text in, text out."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from threading import Lock
from typing import Any, Self

from draftsmith.decode.engine import Engine
from draftsmith.decode.pairing import NONE, Pairing, load_pairing
from draftsmith.decode.sequence import FinishReason, Generation, Request, room_after
from draftsmith.decode.settings import PRESETS, Arrangement, Sampling, Speculation, without_none
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import TARGET
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading import Loading
from draftsmith.progress import warn

# A string is one user message (plain text for a base model), a list of ids is used as it is.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_STEPPING, _NEXT_IN_LINE = Lock(), Lock()


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # the new tokens, EOS included
    finish_reason: FinishReason
    stats: Stats
    error: str | None = None  # why it failed, if `finish_reason` is "error"
    execution: str = "eager"  # or "graph": how its rounds ran


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed answer, in whole characters."""

    text: str
    source: str  # who proposed it: "target", "drafter" or "lookup"
    result: Result | None = None  # on the last chunk


class Decoder:
    """Generates from a target with speculative decoding. The output is distributed as the target's own.

    Sampling options are `max_new_tokens`, `temperature`, `top_p`, `top_k`, `repetition_penalty`, `seed` and `stop`.
    One that is not given comes from the target's generation config.
    """

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._chat = pairing.chat
        self._idle: list[Engine] = []  # the last one used, with its pool, its cached prefixes and its graphs

    @classmethod
    def from_pretrained(
        cls,
        target: str | PathLike[str] | None = None,
        drafter: str | PathLike[str] = NONE,
        **options: Any,
    ) -> Self:
        """Load a target and a drafter: a trained folder, a causal language model, "ngram" or "none".

        A trained drafter knows its target. The options for loading are `device`, `dtype`, `device_map`,
        `quantization`, `execution` and `tensor_parallel_size`, and those for drafting `preset`,
        `num_speculative_tokens`, `tree_size`, `lookup`, `prompt_lookup_min`, `prompt_lookup_max`, `min_confidence`
        and `draft_int8`.
        `contrastive_beta` and `contrastive_alpha` turn on contrastive decoding, which changes the output.
        """
        options = without_none(options)
        loading = Loading.take(options, "decoding settings")
        arrangement = Arrangement.take(options, "decoding settings")
        settings = Speculation.parse(options, "decoding settings")
        return cls(load_pairing(fspath(target) if target else None, fspath(drafter), settings, loading, arrangement))

    def generate(self, prompt: Prompt, **sampling: Any) -> Result:
        (result,) = self._answers([prompt], sampling.pop("batch_size", None), sampling)
        if result.error:
            raise DraftsmithError(result.error)
        return result

    def generate_batch(
        self, prompts: Sequence[Prompt], *, batch_size: int | None = None, **sampling: Any
    ) -> list[Result]:
        """Answer every prompt, `batch_size` at a time. With a `seed`, prompt i is sampled with `seed + i`.

        One that fails does not end the others: it has the `finish_reason` "error", and the cause as its `error`.
        """
        results = self._answers(prompts, batch_size, sampling)
        if errors := [result.error for result in results if result.error]:
            warn(f"{len(errors):,} of {len(results):,} prompts failed. {errors[0]}")
        return results

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Chunk]:
        """Yield the answer as it is written. The chunks' texts add up to the last one's `result.text`."""
        with closing(self._chunks(self._request(prompt, sampling))) as chunks:
            while chunk := self._pairing.target.lm.lead(lambda: next(chunks, None)):
                yield chunk

    def _answers(self, prompts: Sequence[Prompt], batch_size: int | None, sampling: Mapping[str, Any]) -> list[Result]:
        size = PRESETS[self._pairing.speculation.preset].batch_size if batch_size is None else batch_size
        if isinstance(prompts, str) or size < 1:
            raise DraftsmithError("generate_batch takes a list of prompts, and a batch_size of at least 1.")
        requests = [self._request(prompt, sampling, index) for index, prompt in enumerate(prompts)]

        def answer() -> list[Result]:
            with self._engine(min(size, len(requests))) as engine:
                generations = [engine.add(request) for request in requests]
                while len(engine):
                    with _turn():
                        engine.step()
                return [_result(each, engine) for each in generations]

        return self._pairing.target.lm.lead(answer) if requests else []

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with self._engine(slots=1) as engine:
            generation = engine.add(request)
            transcript, sent, token = generation.transcript, 0, 0
            while not generation.finish_reason:
                with _turn():
                    engine.step()
                settled = len(transcript.text) if generation.finish_reason else transcript.settled()
                while token < len(transcript.ends) and sent < settled:
                    end = min(transcript.ends[token], settled)
                    if end > sent:
                        yield Chunk(transcript.text[sent:end], generation.sources[token])
                        sent = end
                    token += transcript.ends[token] <= settled
        if generation.error:
            raise DraftsmithError(generation.error)
        yield Chunk(transcript.text[sent:], TARGET, _result(generation, engine))

    @contextmanager
    def _engine(self, slots: int) -> Iterator[Engine]:
        """Calls that overlap each get their own. One that was interrupted within a step is not used again."""
        with _turn():
            idle, self._idle = [each for each in self._idle if each.slots >= slots], []
            engine = idle[0] if idle else self._pairing.engine(slots)
        engine.scheduler.slots = slots
        try:
            yield engine
        except GeneratorExit:  # a stream was abandoned, between two steps
            for generation in engine.generations():
                engine.remove(generation)
            self._idle = [engine]
            raise
        self._idle = [engine]

    def _request(self, prompt: Prompt, options: Mapping[str, Any], index: int = 0) -> Request:
        sampling = Sampling.resolve(options, self._pairing.target.generation_config)
        room_after(tokens := self._tokens(prompt), self._pairing.target)  # refused here, it costs no engine its caches
        return Request(tokens, sampling.for_sequence(index))

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._chat.prompt([{"role": "user", "content": prompt}]) if prompt else []
        vocabulary = range(self._pairing.target.lm.vocab_size)
        if isinstance(prompt, Sequence) and all(isinstance(each, int) and each in vocabulary for each in prompt):
            return list(prompt)
        if isinstance(prompt, Sequence) and all(map(_is_message, prompt)):
            return self._chat.prompt(prompt)
        raise DraftsmithError(
            "A prompt is a string, a list of messages that each have a role and content, or a list of token ids "
            f"below {len(vocabulary):,}."
        )


@contextmanager
def _turn() -> Iterator[None]:
    """Threads step one at a time: they share controllers and models, and during a capture none may wait for a GPU."""
    with ExitStack() as held:
        with _NEXT_IN_LINE:  # or else the thread that has just stepped would be first again
            held.enter_context(_STEPPING)
        yield


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _result(generation: Generation, engine: Engine) -> Result:
    assert generation.finish_reason
    text, tokens = generation.transcript.text, generation.new_tokens
    return Result(text, tokens, generation.finish_reason, generation.stats, generation.error, engine.execution)
