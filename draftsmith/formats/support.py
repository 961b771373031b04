"""Which format can hold which drafter. This is known from a recipe alone, so it can be said before training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.heads import HEADS
from draftsmith.heads.base import choose_taps
from draftsmith.heads.native_mtp import METHOD as NATIVE_MTP
from draftsmith.heads.native_mtp import has_mtp
from draftsmith.models.checkpoint import lineage
from draftsmith.models.loading import Target

FormatName = Literal[
    "draftsmith", "vllm", "sglang", "speculators", "transformers", "medusa", "vllm-medusa", "redrafter"
]
NATIVE = "draftsmith"
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
BLOCK_METHODS = "dflash", "dspark", "dflash2"
METHODS: dict[str, tuple[str, ...]] = {
    "vllm": ("draft-model", "eagle", "eagle3", *BLOCK_METHODS, NATIVE_MTP),
    "sglang": ("draft-model", "eagle", "eagle3", *BLOCK_METHODS, NATIVE_MTP),
    "speculators": ("eagle3", *BLOCK_METHODS),
    "transformers": ("draft-model", "dflash"),
    "medusa": ("medusa",),
    "vllm-medusa": ("medusa",),
    "redrafter": ("redrafter",),
}
# The options that a format cannot express, by method.
_LACKS: dict[tuple[str, str], tuple[str, ...]] = {
    ("vllm", "eagle"): ("train_output", "fc_bias"),
    ("sglang", "eagle"): ("train_output",),
    ("sglang", "eagle3"): ("norm_before_residual", "qk_norm"),
    ("vllm", "dflash"): ("sample_from_anchor",),
    ("speculators", "dflash"): ("sample_from_anchor",),
    ("sglang", "dflash"): ("sample_from_anchor", "train_output"),
    ("transformers", "dflash"): ("sample_from_anchor", "previous_token_rank", "train_output"),
    ("sglang", "dspark"): ("train_output",),
    **{(name, NATIVE_MTP): ("draft_vocab_size", "train_output") for name in ENGINES},
    **{
        (name, "dflash2"): ("sample_from_anchor", "draft_vocab_size", "train_output")
        for name in (*ENGINES, "speculators")
    },
}

# Families whose code in the engine has no way to hand over the streams that EAGLE-3 and DFlash read.
_NEVER_TAPPED = {"gemma", "gemma2", "gpt2", "mixtral", "opt", "phimoe", "stablelm"}
_UNTAPPED = {
    "vllm": _NEVER_TAPPED | {"cohere", "gemma3_text", "qwen2_moe"},
    "sglang": _NEVER_TAPPED | {"cohere", "granite", "olmo", "olmo2", "phi", "starcoder2"},
}
_UNTAPPED["speculators"] = _UNTAPPED["vllm"]


@dataclass(frozen=True)
class Design:
    """A drafter, trained or not."""

    method: str
    options: Any
    adapts_target: bool
    target: Target | None = None  # without it, what depends on the target goes unchecked

    def obstacle(self, name: str) -> str | None:
        """Why the format cannot hold it."""
        return None if name == NATIVE else next(self._obstacles(name), None)

    def require(self, name: str) -> None:
        if obstacle := self.obstacle(name):
            others = ", ".join(each for each in (NATIVE, *METHODS) if not self.obstacle(each))
            raise DraftsmithError(
                f"{name} cannot run this drafter: {obstacle}. It fits the formats {others}. "
                f"The methods that {name} runs are {', '.join(METHODS[name])}."
            )

    def serving_note(self) -> str:
        obstacles = {title: self.obstacle(name) for name, title in ENGINES.items()}
        able = " and ".join(title for title, obstacle in obstacles.items() if not obstacle)
        notes = [f"{title} cannot serve this drafter: {obstacle}." for title, obstacle in obstacles.items() if obstacle]
        return " ".join(([f"{able} can serve this drafter."] if able else []) + notes)

    def _obstacles(self, name: str) -> Iterator[str]:
        if self.method not in METHODS[name]:
            yield f"it has no {self.method}"
        if self.adapts_target:
            yield "the drafter needs its adapter on the target"
        for option in "sliding_window", "causal_layers":
            if getattr(self.options, option, None):
                yield f"the export does not carry drafter.{option}"
        if self.method == "eagle3" and self.options.num_layers > 1:
            yield "the export holds only one EAGLE-3 layer"
        for option in _LACKS.get((name, self.method), ()):
            if getattr(self.options, option):
                yield f"it lacks drafter.{option}"
        if self.target and self.method in HEADS:
            yield from self._target_obstacles(name, self.target)

    def _target_obstacles(self, name: str, target: Target) -> Iterator[str]:
        if self.method == NATIVE_MTP and not has_mtp(target):
            yield "the target has no MTP module of its own"
        if self.method == NATIVE_MTP and len(lineage(target.identity.pinned)) > 1:
            yield "the module goes back into the target's checkpoint, and this target is an adapter: merge it first"
        if self.method in ("eagle3", *BLOCK_METHODS):
            taps, last = choose_taps(target, self.options.taps), target.identity.num_layers
            if (family := target.lm.config.model_type) in _UNTAPPED.get(name, ()):
                yield f"it cannot tap the layers of a {family} model, and so runs only eagle or a draft-model for one"
            if name in ("sglang", "transformers") and (taps[0] == 0 or taps[-1] == last):
                yield f"it can tap only layers 1 to {last - 1}"
            if name == "sglang" and self.method == "eagle3" and len(taps) == 1:
                yield "it needs more than one tap"
        if target.lm.output.projection.bias is not None:
            yield "it would leave out the bias of the target's output layer"
        if self.method in BLOCK_METHODS[1:] and target.lm.output.softcap:
            yield "it would not cap the logits as this target does"
        scale = getattr(target.lm.model.get_input_embeddings(), "embed_scale", 1.0)
        if (
            self.method in ("eagle", "redrafter", *BLOCK_METHODS)
            and name != "transformers"
            and torch.as_tensor(scale) != 1
        ):
            yield "it would not scale the embeddings as this target does"
