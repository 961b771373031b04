"""The public decoder: text in, text out."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from threading import Lock
from typing import Any, Self

from torch import nn
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from draftsmith.data.chat.responses import ResponseReader, verbatim_reader
from draftsmith.data.images.image import OWN_FILES
from draftsmith.decode.engine import Engine
from draftsmith.decode.logprobs import Logprob
from draftsmith.decode.model_pair import NONE, ModelPair, drafter_name, load_pair
from draftsmith.decode.sequence import FinishReason, Generation, Request, remaining_context
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import TARGET
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading.in_memory import either, target_source
from draftsmith.options import Options
from draftsmith.options.decoding import PRESETS, Sampling
from draftsmith.progress import warn

# A string is one user message (plain text for a base model), a list of ids is used as it is.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_STEPPING, _NEXT_IN_LINE = Lock(), Lock()


@dataclass(frozen=True)
class Result:
    text: str  # the content, without reasoning and tool calls
    token_ids: list[int]  # the new tokens, EOS included
    finish_reason: FinishReason
    stats: Stats
    error: str | None = None  # why it failed, if `finish_reason` is "error"
    execution: str = "eager"  # or "graph": how its rounds ran
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in OpenAI's API, but arguments are objects
    logprobs: list[Logprob] = field(default_factory=list)  # if requested: one for each of `token_ids`

    @property
    def message(self) -> dict[str, Any]:
        """The answer, to append to the conversation."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: part for key, part in parts.items() if part}


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed answer, in whole characters."""

    text: str
    source: str  # who proposed it: "target", "drafter" or "lookup"
    result: Result | None = None  # on the last chunk
    reasoning: str = ""


class Decoder:
    """Generates from a target with speculative decoding. The output is distributed as the target's own.

    Sampling options are `max_new_tokens`, `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty`,
    `presence_penalty`, `frequency_penalty`, `logit_bias`, `suppress_tokens`, `ignore_eos`, `logprobs`, `seed` and
    `stop`. One that is not given comes from the target's generation config. A chat also takes `tools` and
    `chat_template_kwargs`. Images are parts of a message, or `images` for a string: paths, data URLs or Pillow's.
    """

    def __init__(self, pairing: ModelPair) -> None:
        self._pair = pairing
        self._chat = pairing.chat
        self._idle: list[Engine] = []  # The last engine is kept for its pool, its cached prefixes and its graphs.

    @classmethod
    def from_pretrained(
        cls,
        target: str | PathLike[str] | nn.Module | None = None,
        drafter: str | PathLike[str] = NONE,
        *,
        model: str | PathLike[str] | nn.Module | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> Self:
        """Load a target and a drafter: a trained folder, a causal language model, "ngram" or "none".

        The target, which may also be given as `model`, is a Hub id, a folder, or a transformers or peft model that is
        loaded. A loaded model is left as it is, and shares its weights with the decoder.

        A trained drafter knows its target. The options for loading are `device`, `dtype`, `device_map`,
        `quantization`, `execution` and `tensor_parallel_size`, and those for drafting `preset`,
        `num_speculative_tokens`, `tree_size`, `lookup`, `prompt_lookup_min`, `prompt_lookup_max`, `min_confidence`
        and `draft_int8`.
        `contrastive_beta` and `contrastive_alpha` turn on contrastive decoding, which changes the output.
        """
        if (given := Options.of(options)).sampling:
            raise DraftsmithError(f"{next(iter(given.sampling))} is an option of `generate`. Give it there.")
        source = target_source(either(target, model), tokenizer, given.loading.trust_remote_code)
        return cls(load_pair(source, drafter_name(drafter), given.speculation, given.loading, given.pair_config))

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
        with closing(self._chunks(*self._request(prompt, sampling))) as chunks:
            while chunk := self._pair.target.lm.lead(lambda: next(chunks, None)):
                yield chunk

    def _answers(self, prompts: Sequence[Prompt], batch_size: int | None, sampling: Mapping[str, Any]) -> list[Result]:
        size = PRESETS[self._pair.speculation.preset].batch_size if batch_size is None else batch_size
        if isinstance(prompts, str) or size < 1:
            raise DraftsmithError("generate_batch takes a list of prompts, and a batch_size of at least 1.")
        requests = [self._request(prompt, sampling, index) for index, prompt in enumerate(prompts)]

        def answer() -> list[Result]:
            with self._engine(min(size, len(requests))) as engine:
                generations = [engine.add(request) for request, _ in requests]
                while len(engine):
                    with _turn():
                        engine.step()
                return [
                    _result(generation, engine, reader)
                    for generation, (_, reader) in zip(generations, requests, strict=True)
                ]

        return self._pair.target.lm.lead(answer) if requests else []

    def _chunks(self, request: Request, reader: ResponseReader) -> Generator[Chunk, None, None]:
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
                        if (delta := reader.feed(transcript.text[sent:end])).content or delta.reasoning:
                            yield Chunk(delta.content, generation.sources[token], reasoning=delta.reasoning)
                        sent = end
                    token += transcript.ends[token] <= settled
        if generation.error:
            raise DraftsmithError(generation.error)
        rest = reader.rest((result := _result(generation, engine, reader)).message)
        yield Chunk(rest.content, TARGET, result, rest.reasoning)

    @contextmanager
    def _engine(self, slots: int) -> Iterator[Engine]:
        """Overlapping calls each get their own engine. An engine that was interrupted within a step is not reused."""
        if loaded_model := self._pair.target.loaded_model:
            loaded_model.require_unchanged()
        with _turn():
            idle, self._idle = [kept for kept in self._idle if kept.slots >= slots], []
            engine = idle[0] if idle else self._pair.engine(slots)
        engine.scheduler.slots = slots
        try:
            yield engine
        except GeneratorExit:  # a stream was abandoned, between two steps
            for generation in engine.generations():
                engine.remove(generation)
            self._idle = [engine]
            raise
        self._idle = [engine]

    def _request(self, prompt: Prompt, options: Mapping[str, Any], index: int = 0) -> tuple[Request, ResponseReader]:
        options = dict(options)
        prompt = _with_images(prompt, options.pop("images", None))
        tokens, reader = self._tokens(prompt, options.pop("tools", None), options.pop("chat_template_kwargs", None))
        sampling = Sampling.resolve(options, self._pair.target.generation_config)
        remaining_context(tokens, self._pair.target)  # An error raised inside the engine would lose its caches.
        sampling.require_known_tokens(self._pair.target.lm.vocab_size)
        return Request(tokens, sampling.for_sequence(index), spells_special=reader.parses), reader

    def _tokens(self, prompt: Any, tools: Any, template_args: Any) -> tuple[list[int], ResponseReader]:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt else []
        if not (isinstance(tools, list | tuple | None) and isinstance(template_args, Mapping | None)):
            raise DraftsmithError("tools is a list of JSON schemas or functions, and chat_template_kwargs a dict.")
        vocabulary = range(self._pair.target.lm.vocab_size)
        if isinstance(prompt, Sequence) and all(isinstance(token, int) and token in vocabulary for token in prompt):
            if prompt and (tools or template_args):
                raise DraftsmithError("Token ids are used as they are. Give messages, for tools or template arguments.")
            return list(prompt), verbatim_reader()
        if isinstance(prompt, Sequence) and all(map(_is_message, prompt)):
            tokens, offered = self._chat.request(prompt, list(map(_schema_of, tools or ())), template_args, OWN_FILES)
            return tokens, self._chat.responses.reader(tokens, offered)
        raise DraftsmithError(
            "A prompt is a string, a list of messages that each have a role and content, or a list of token ids "
            f"below {len(vocabulary):,}."
        )


@contextmanager
def _turn() -> Iterator[None]:
    """Let one thread step at a time. Threads share controllers and models, and none may use a GPU during a capture."""
    with ExitStack() as held:
        with _NEXT_IN_LINE:  # Without this queue, the thread that has just stepped would win the lock again.
            held.enter_context(_STEPPING)
        yield


def _with_images(prompt: Prompt, images: Any) -> Prompt:
    if not (images := images if isinstance(images, list | tuple | None) else [images]):
        return prompt
    if not isinstance(prompt, str):
        raise DraftsmithError("images= goes with a string. In messages, give each image as a part of the content.")
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    return [{"role": "user", "content": parts}]


def _schema_of(tool: Any) -> Any:
    try:
        return get_json_schema(tool) if callable(tool) else tool
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise DraftsmithError(f"A tool needs type hints and a docstring in Google's style: {error}") from None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _result(generation: Generation, engine: Engine, reader: ResponseReader) -> Result:
    assert generation.finish_reason
    message = reader.finish(generation.transcript.text)
    return Result(
        message["content"],
        generation.new_tokens,
        generation.finish_reason,
        generation.stats,
        generation.error,
        engine.execution,
        message.get("reasoning_content", ""),
        message.get("tool_calls", []),
        generation.logprobs,
    )
