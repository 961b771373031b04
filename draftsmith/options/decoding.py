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
NOT_FLAGS = "logit_bias", "suppress_tokens", "logprobs"  # These sampling options exist only in Python and in requests.


@dataclass(frozen=True)
class Preset:
    """The limits within which the controller sizes drafts, and the defaults that go with them."""

    nodes: int = 32
    branches: int = 8
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 4
    batch_size: int = 8  # the default of `generate_batch`


PRESETS = {
    None: Preset(),
    "chat": Preset(nodes=5, batch_size=4),  # no round takes much longer than another
    "batch": Preset(nodes=8, branches=2, prompt_lookup_min=2, batch_size=64),  # little work on unlikely candidates
    "code": Preset(nodes=64, branches=1, prompt_lookup_max=8),  # one deep chain
}


class Sampling(Schema):
    """How one sequence's tokens are chosen, and when its answer ends."""

    max_new_tokens: int = Field(
        default=256,
        gt=0,
        description="The most tokens in an answer. An answer also ends at the target's context limit.",
    )
    temperature: float = Field(default=0.0, ge=0, description="The sampling temperature. 0 is greedy decoding.")
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Sample only from the likeliest tokens whose probabilities sum to this. 1 is off.",
    )
    top_k: int = Field(
        default=0, ge=-1, description="Sample only from this many of the likeliest tokens. 0 and -1 are off."
    )
    min_p: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Sample only from tokens that are at least this likely, relative to the likeliest. 0 is off.",
    )
    repetition_penalty: float = Field(
        default=1.0,
        gt=0,
        description="Above 1, tokens of the prompt or the answer become less likely, as in transformers.",
    )
    presence_penalty: float = Field(
        default=0.0,
        ge=-2,
        le=2,
        description="Subtracted from the logit of each token that is already in the answer, as in OpenAI's API.",
    )
    frequency_penalty: float = Field(
        default=0.0,
        ge=-2,
        le=2,
        description="Subtracted from a token's logit once for each time that it is in the answer.",
    )
    logit_bias: dict[NonNegativeInt, float] = Field(
        default_factory=dict,
        description="Maps token ids to amounts that are added to their logits, before the penalties.",
    )
    suppress_tokens: tuple[int, ...] = Field(default=(), description="The ids of tokens that are never generated.")
    ignore_eos: bool = Field(
        default=False, description="Keep generating after the end-of-sequence token, up to the longest answer."
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=MOST_LOGPROBS,
        description="Return each token's log-probability and this many alternatives, before any penalty or "
        "temperature.",
    )
    seed: int | None = Field(default=None, description="Makes sampling repeatable. Prompt i of a batch uses seed + i.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), description="End the text before the first of these strings. The flag may be repeated."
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

    num_speculative_tokens: DraftSize | None = Field(
        default=None, description="Draft a chain of this fixed length, as serving engines do."
    )
    tree_size: DraftSize | None = Field(
        default=None,
        description="Draft a tree of this many nodes. With neither this nor a fixed chain, the controller sizes "
        "drafts.",
    )
    preset: Literal["chat", "batch", "code"] | None = Field(
        default=None,
        description="Limits the controller's drafts: chat for steady latency, batch for throughput, or code for one "
        "deep chain.",
    )
    lookup: bool | None = Field(
        default=None,
        description="Add prompt lookup's candidates to drafts. On by default, unless a drafter drafts a fixed chain.",
    )
    prompt_lookup_min: int = Field(
        default=Preset.prompt_lookup_min,
        ge=1,
        le=32,
        description="The shortest n-gram that prompt lookup matches. The batch preset raises it to 2.",
    )
    prompt_lookup_max: int = Field(
        default=Preset.prompt_lookup_max,
        ge=1,
        le=32,
        description="The longest n-gram that prompt lookup matches. The code preset raises it to 8.",
    )
    min_confidence: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Stop drafting when the estimated probability of reaching the next depth falls below this.",
    )
    draft_int8: bool = Field(default=False, description="Run the drafter with int8 weights, on a CPU.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_lookup_lengths(cls, values: Any) -> Any:
        """Take missing lengths from the preset, adjusted so that they do not conflict with a length that is given."""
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
        """Whether, above temperature 0, draft tokens are sampled from the drafter rather than its likeliest taken."""
        return bool(self.num_speculative_tokens and not self.uses_lookup(has_drafter))

    def uses_lookup(self, has_drafter: bool) -> bool:
        if self.lookup is not None:
            return self.lookup
        return not (has_drafter and self.num_speculative_tokens)


class PairConfig(Schema):
    """How the target and the drafter are combined."""

    speculative_draft_tensor_parallel_size: int = Field(
        default=1, description="The ranks that run the drafter. It must be 1, because the first rank drafts alone."
    )
    contrastive_beta: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="Turns on contrastive decoding, which changes the output: steer away from the draft model by this"
        " much.",
    )
    contrastive_alpha: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="Contrastive decoding chooses only among tokens at least this likely, relative to the likeliest.",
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
