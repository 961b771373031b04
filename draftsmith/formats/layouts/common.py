"""What the formats of other toolkits have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.errors import DraftsmithError
from draftsmith.files import write_json
from draftsmith.heads.base import OWN_OUTPUT, Head
from draftsmith.models.sizes import Sizes

Config = Mapping[str, Any]

CONFIG, WEIGHTS = "config.json", "model.safetensors"
TOKEN_MAP = "token_map.pt"
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Exported:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    weights: str = WEIGHTS
    token_map: list[int] | None = None  # the draft vocabulary, for an engine that takes it in a file of its own

    def save(self, folder: Path) -> None:
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / self.weights, {"format": "pt"})
        if self.token_map:
            torch.save(self.token_map, folder / TOKEN_MAP)
        write_json(folder / CONFIG, self.config)


@dataclass(frozen=True)
class Imported:
    """A head in our own terms. Without `vocabulary` among its tensors, it drafts over the whole vocabulary."""

    method: str
    options: dict[str, Any]
    tensors: dict[str, Tensor] = field(repr=False)


Reader = Callable[[Config, dict[str, Tensor]], Imported]


def architectures_of(config: Config) -> str:
    return " ".join(map(str, config.get("architectures") or ()))


def trained_tensors(head: Head) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in head.own_tensors().items() if name not in ("vocabulary", OWN_OUTPUT)}


def is_reduced(head: Head) -> bool:
    return len(head.vocabulary) < head.vocab_size


def renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename(name: str) -> str:
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def output_tensors(head: Head) -> dict[str, Tensor]:
    """The output matrix with its token maps. `d2t` holds offsets, and must be absent if the vocabulary is whole."""
    tensors: dict[str, Tensor] = {"lm_head.weight": head.output.projection.weight}
    if is_reduced(head):
        kept = torch.zeros(head.vocab_size, dtype=torch.bool, device=head.device).index_fill(0, head.vocabulary, True)
        tensors |= {"d2t": head.vocabulary - torch.arange(len(head.vocabulary), device=head.device), "t2d": kept}
    return tensors


def widened(matrix: Tensor, head: Head) -> Tensor:
    """[draft vocabulary, width] -> [vocabulary, width]. A token left out gets the mean logit, and so never wins."""
    return matrix.mean(dim=0).repeat(head.vocab_size, 1).index_copy(0, head.vocabulary, matrix)


def read_output(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
    """The tensors with the output matrix and the token maps in our terms, and whether there is such a matrix."""
    found = renamed(tensors, {"lm_head.weight": OWN_OUTPUT})
    found.pop("t2d", None)
    if (offsets := found.pop("d2t", None)) is not None:
        found["vocabulary"] = offsets.long() + torch.arange(len(offsets))
    return found, OWN_OUTPUT in found


def layer_config(head: Head, sizes: Sizes, layers: int, model_type: str) -> dict[str, Any]:
    """RoPE is spelt in both ways, since a reader that misses its own silently takes a base of 10000."""
    scaled = sizes.rope["rope_type"] != "default"
    return {
        "model_type": model_type,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.epsilon,
        "vocab_size": head.vocab_size,
        "max_position_embeddings": sizes.positions,
        "rope_parameters": sizes.rope,
        "rope_theta": sizes.rope["rope_theta"],
        **({"rope_scaling": sizes.rope} if scaled else {}),
        "tie_word_embeddings": False,
    }


def window_config(windows: Sequence[int | None]) -> dict[str, Any]:
    """Return the keys for layers with these windows. A Qwen3 config drops the window without `use_sliding_window`."""
    config: dict[str, Any] = {"layer_types": [SLIDING if window else "full_attention" for window in windows]}
    window = next(filter(None, windows), None)
    return config | ({"sliding_window": window, "use_sliding_window": True} if window else {})


def layer_options(config: Config) -> dict[str, Any]:
    """The sizes of an imported head's layers, which need not be the target's."""
    require(config.get("hidden_act", "silu") == "silu", "an activation other than SiLU")
    require(SLIDING not in (config.get("layer_types") or ()), "sliding-window layers")
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta") or 10_000.0)
    require(rope["rope_type"] in ("default", "linear", "llama3", "yarn"), f"RoPE of the type {rope['rope_type']}")
    require(rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) == 1, "partial RoPE")
    heads = config["num_attention_heads"]
    return {
        "intermediate_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_parameters": rope,
    }


class Unsupported(DraftsmithError):
    """An imported checkpoint uses something that our heads lack."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Unsupported(otherwise)
