"""Which format can hold which drafter. This is known from a recipe alone, so it can be said before training."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from draftsmith.errors import DraftsmithError
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.heads.base import choose_taps
from draftsmith.heads.methods.native_mtp import METHOD as NATIVE_MTP
from draftsmith.heads.methods.native_mtp import has_mtp
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.target import Target

FormatName = Literal[
    "draftsmith", "vllm", "sglang", "llama.cpp", "speculators", "transformers", "medusa", "vllm-medusa", "redrafter"
]
NATIVE, LLAMA_CPP = "draftsmith", "llama.cpp"
ENGINES = {"vllm": "vLLM", "sglang": "SGLang", LLAMA_CPP: LLAMA_CPP}
BLOCK_METHODS = "dflash", "dspark", "dflash2"
HELD_METHODS: dict[str, tuple[str, ...]] = {
    "vllm": ("draft-model", "eagle", "eagle3", *BLOCK_METHODS, NATIVE_MTP),
    "sglang": ("draft-model", "eagle", "eagle3", *BLOCK_METHODS, NATIVE_MTP),
    LLAMA_CPP: ("draft-model", "eagle3", *BLOCK_METHODS),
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
    (LLAMA_CPP, "eagle3"): ("fc_norm", "norm_output", "qk_norm"),  # it would silently ignore the second
    (LLAMA_CPP, "dflash"): ("sample_from_anchor", "train_output"),
    (LLAMA_CPP, "dspark"): ("train_output",),
    **{(name, NATIVE_MTP): ("draft_vocab_size", "train_output") for name in ENGINES},
    **{
        (name, "dflash2"): ("sample_from_anchor", "draft_vocab_size", "train_output")
        for name in (*ENGINES, "speculators")
    },
}

# Families whose code in the engine has no way to hand over the streams that EAGLE-3 and the block drafters read.
_NEVER_TAPPED = {"cohere", "gemma2", "gpt2", "mixtral", "opt", "phimoe"}
_OLDER = {"gemma", "olmo", "olmo2", "phi", "stablelm", "starcoder2"}
_EAGLE3_ALONE = {"gemma3_text", "glm4_moe", "llama4_text", "qwen2", "qwen2_moe"}  # in SGLang
_UNTAPPED = {
    "vllm": _NEVER_TAPPED | {"gemma3_text"},
    "speculators": _NEVER_TAPPED | {"gemma3_text"},
    "sglang": _NEVER_TAPPED | _OLDER | {"granite"},
    LLAMA_CPP: (_NEVER_TAPPED - {"mixtral"}) | _OLDER | _EAGLE3_ALONE | {"deepseek_v3", "gpt_neox", "phi3"},
}


def gguf_type(name: str) -> str:
    """A GGUF file's type, as llama-quantize spells it."""
    if not re.fullmatch(r"B?F16|F32|[IT]?Q\d_[0-9A-Z_]+|F8_E4M3|[MN][XV]FP4\w*", name.upper()):
        raise DraftsmithError(f"There is no GGUF file type {name!r}. Give one such as BF16, Q8_0 or Q4_K_M.")
    return name.upper()


def options_for(name: str | None, method: str) -> dict[str, bool]:
    """The defaults that a new head gives up, so that the format can hold it."""
    lacking = _LACKS.get((name or NATIVE, method), ())
    return {option: False for option in lacking if HEADS[method].Options.model_fields[option].default is True}


@dataclass(frozen=True)
class Design:
    """A drafter, trained or not."""

    method: str
    options: Any
    adapts_target: bool
    target: Target | None = None  # without it, what depends on the target goes unchecked

    @classmethod
    def of(cls, folder: DrafterFolder, target: Target | None) -> Self:
        kind = HEADS.get(folder.method)
        options = kind.Options.parse(folder.options, f"options in {folder.name}") if kind else None
        return cls(folder.method, options, folder.adapter is not None, target)

    def obstacle(self, name: str) -> str | None:
        """Why the format cannot hold it."""
        return None if name == NATIVE else next(self._obstacles(name), None)

    def require(self, name: str) -> None:
        if obstacle := self.obstacle(name):
            others = ", ".join(each for each in (NATIVE, *HELD_METHODS) if not self.obstacle(each))
            raise DraftsmithError(
                f"{name} cannot run this drafter: {obstacle}. It fits the formats {others}. "
                f"The methods that {name} runs{' for this target' * bool(self.target)} are: {self._methods(name)}."
            )

    def _methods(self, name: str) -> str:
        def runs(method: str) -> bool:
            options = HEADS[method].Options(**options_for(name, method)) if method in HEADS else None
            return not Design(method, options, False, self.target).obstacle(name)

        return ", ".join(filter(runs, HELD_METHODS[name]))

    def serving_note(self) -> str:
        obstacles = {title: self.obstacle(name) for name, title in ENGINES.items()}
        able = " and ".join(title for title, obstacle in obstacles.items() if not obstacle)
        able = able.replace(" and ", ", ", max(0, able.count(" and ") - 1))
        notes = [f"{title} cannot serve this drafter: {obstacle}." for title, obstacle in obstacles.items() if obstacle]
        return " ".join(([f"{able} can serve this drafter."] if able else []) + notes)

    def _obstacles(self, name: str) -> Iterator[str]:
        if self.method not in HELD_METHODS[name]:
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
            untapped = _EAGLE3_ALONE if name == "sglang" and self.method != "eagle3" else set()
            if (family := target.lm.config.model_type) in untapped | _UNTAPPED.get(name, set()):
                yield f"it cannot tap the layers of a {family} model for {self.method}"
            if name in ("sglang", "transformers") and (taps[0] == 0 or taps[-1] == last):
                yield f"it can tap only layers 1 to {last - 1}"
            if name == LLAMA_CPP and taps[-1] == last:
                yield f"it can tap only layers up to {last - 1}"
            if name == LLAMA_CPP and self.method == "eagle3" and len(taps) != 3:
                yield "it needs exactly three taps"
            if name == LLAMA_CPP and self.method == "dflash2":
                most = (math.isqrt(4 * target.lm.width + 1) - 1) // 2  # k + k² scores must fit into one hidden state
                if self.options.selector_top_k > most:
                    yield f"drafter.selector_top_k can be {most} at most for a target of this width"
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
