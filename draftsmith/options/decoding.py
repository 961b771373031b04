"""The decoding settings and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from draftsmith.errors import DraftsmithError
from draftsmith.options.generation_config import inherited_sampling
from draftsmith.schema import Schema

DraftSize = Annotated[int, Field(ge=1, le=256)]
LARGEST_BATCH = 2**16
BatchSize = Annotated[int, Field(ge=1, le=LARGEST_BATCH)]
MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Preset:
    """The limits within which the controller sizes drafts, and the defaults that go with them."""

    nodes: int = 32
    branches: int = 8
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 4
    batch_size: int = 8  # of `generate_batch`


PRESETS = {
    None: Preset(),
    "chat": Preset(nodes=5, batch_size=4),  # no round takes much longer than another
    "batch": Preset(nodes=8, branches=2, prompt_lookup_min=2, batch_size=64),  # little work on unlikely candidates
    "code": Preset(nodes=64, branches=1, prompt_lookup_max=8),  # one deep chain
}


class Sampling(Schema):
    """What one sequence's output should be."""

    max_new_tokens: int = Field(default=256, gt=0, description="The longest answer.")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Sample from the likeliest tokens that hold this share.")
    top_k: int = Field(default=0, ge=-1, description="Sample from this many tokens; 0 and -1 are off.")
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Sample from tokens at least this likely, relative to the likeliest."
    )
    repetition_penalty: float = Field(default=1.0, gt=0, description="Above 1, tokens already seen become less likely.")
    presence_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Subtracted from the logit of each token that the answer has."
    )
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, description="The same, for each time that it has it.")
    logit_bias: dict[NonNegativeInt, float] = Field(default_factory=dict)  # by token id, added before the penalties
    suppress_tokens: tuple[int, ...] = ()  # never generated
    ignore_eos: bool = Field(default=False, description="Write on after the end of the answer, to the full length.")
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)  # the likeliest tokens to list beside each
    seed: int | None = Field(default=None, description="Makes sampling repeatable.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), description="End the answer before this text. Repeatable."
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def biases(self) -> bool:
        return bool(self.logit_bias or self.suppress_tokens)

    def require_known_tokens(self, vocab_size: int) -> None:
        if (token := max(self.logit_bias, default=0)) >= vocab_size:
            raise DraftsmithError(f"logit_bias has the unknown token {token}. Ids must be from 0 to {vocab_size - 1}.")

    def for_sequence(self, index: int) -> Self:
        """Give each of several sequences a seed of its own."""
        return self if self.seed is None else self.model_copy(update={"seed": self.seed + index})

    @classmethod
    def resolve(cls, given: Mapping[str, Any], generation_config: Any) -> Self:
        """What is given wins over the target's generation config, which wins over the defaults above."""
        return cls.parse(without_none(inherited_sampling(generation_config)) | without_none(given), "sampling settings")


class Speculation(Schema):
    """How drafts are made. None of it changes the output's distribution."""

    num_speculative_tokens: DraftSize | None = Field(default=None, description="Draft a fixed chain of this length.")
    tree_size: DraftSize | None = Field(
        default=None, description="Draft a tree of this many nodes. With neither this nor a chain, the size adapts."
    )
    preset: Literal["chat", "batch", "code"] | None = Field(
        default=None, description="chat for steady latency, batch for throughput, or code for deep drafts."
    )
    lookup: bool | None = Field(
        default=None, description="Add prompt lookup's candidates. On by default, except beside a fixed chain."
    )
    prompt_lookup_min: int = Field(
        default=Preset.prompt_lookup_min, ge=1, le=32, description="The shortest match that lookup continues."
    )
    prompt_lookup_max: int = Field(
        default=Preset.prompt_lookup_max, ge=1, le=32, description="The longest match that lookup searches for."
    )
    min_confidence: float | None = Field(
        default=None, ge=0, le=1, description="Stop drafting once the draft's chance of acceptance falls below this."
    )
    draft_int8: bool = Field(default=False, description="Run the drafter with int8 weights, on a CPU.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_lookup_lengths(cls, values: Any) -> Any:
        """From the preset, though never in conflict with the one that is given."""
        preset = PRESETS.get(str(values.get("preset")), PRESETS[None])
        shortest, longest = preset.prompt_lookup_min, preset.prompt_lookup_max
        if isinstance(given := values.get("prompt_lookup_min"), int):
            longest = max(longest, given)
        if isinstance(given := values.get("prompt_lookup_max"), int):
            shortest = max(1, min(shortest, given))
        return {"prompt_lookup_min": shortest, "prompt_lookup_max": longest, **values}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_speculative_tokens and self.tree_size:
            raise ValueError("give num_speculative_tokens for a chain or tree_size for a tree, not both")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min must not exceed prompt_lookup_max")
        return self

    @property
    def adapts(self) -> bool:
        """Whether the controller sizes the drafts."""
        return not (self.num_speculative_tokens or self.tree_size)

    def draws_chains(self, has_drafter: bool) -> bool:
        """Whether the drafts of a sequence that samples are drawn from the drafter's distribution, and not chosen."""
        return bool(self.num_speculative_tokens and not self.uses_lookup(has_drafter))

    def uses_lookup(self, has_drafter: bool) -> bool:
        if self.lookup is not None:
            return self.lookup
        return not (has_drafter and self.num_speculative_tokens)


class PairConfig(Schema):
    """How the target and the drafter are put together."""

    speculative_draft_tensor_parallel_size: int = Field(default=1, description="Only 1: the first rank drafts alone.")
    contrastive_beta: float | None = Field(
        default=None, gt=0, le=100, description="Changes the output: steer away from the draft model by this much."
    )
    contrastive_alpha: float = Field(
        default=0.1, gt=0, le=1, description="Only tokens this likely, relative to the likeliest, can then be chosen."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.speculative_draft_tensor_parallel_size != 1:
            raise ValueError("speculative_draft_tensor_parallel_size must be 1: the first rank drafts alone")
        if "contrastive_alpha" in self.model_fields_set and not self.contrastive_beta:
            raise ValueError("contrastive_alpha needs contrastive_beta, which turns contrastive decoding on")
        return self


NO_SPECULATION = Speculation(lookup=False)


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
