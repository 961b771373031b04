"""The shape of any target, on the meta device, from its `config.json` alone. No code of the model's own is run.

If transformers knows the family, its class gives the shape. Otherwise a Llama, or a Mixtral if there are experts,
stands in with the sizes that the config states. That is enough to size a head and to estimate an engine's costs.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from draftsmith.errors import DraftsmithError
from draftsmith.files import read_json
from draftsmith.models.loading.checkpoint import Checkpoint, fetching
from draftsmith.models.loading.multimodal import drop_towers, skeleton

_TEXT_SECTIONS = "text_config", "llm_config", "language_config"
# These are the names that configs use for each of a stand-in's settings, besides the setting's own name.
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("num_layers", "n_layer", "n_layers"),
    "vocab_size": ("padded_vocab_size",),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("multi_query_group_num", "num_attention_groups"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_hidden_size", "n_inner"),
    "rms_norm_eps": ("layer_norm_epsilon", "layernorm_epsilon", "layer_norm_eps", "norm_eps"),
    "max_position_embeddings": ("seq_length", "n_positions", "max_seq_len"),
    "num_local_experts": ("num_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("moe_top_k", "moe_k"),
}
_REQUIRED = "hidden_size", "num_hidden_layers", "vocab_size", "num_attention_heads"
_LOGIT_KEYS = "logit_scale", "logits_scaling", "output_multiplier", "final_logit_softcapping"
_CARRIED = "architectures", "dtype", "torch_dtype", "quantization_config", "eos_token_id", "tie_word_embeddings"


class FinalNorm(nn.Module):
    """A stand-in's final norm. A config does not say which kind it is, so that is settled against a server."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.epsilon = epsilon
        self.centred = False  # A layer norm subtracts the mean, and an RMS norm does not.
        self.offset = 0.0  # Some families scale by 1 + weight.

    def forward(self, states: Tensor) -> Tensor:
        normalise = nn.functional.layer_norm if self.centred else nn.functional.rms_norm
        unit = normalise(states.float(), self.weight.shape, eps=self.epsilon)
        return (unit * (self.weight.float() + self.offset) + self.bias.float()).to(states.dtype)


def outline_config(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's config as transformers reads it, or else that of a stand-in."""
    stated = read_json(checkpoint.folder / "config.json")
    text = next((stated[key] for key in _TEXT_SECTIONS if isinstance(stated.get(key), dict)), stated)
    carried = {key: stated[key] for key in _CARRIED if key in stated}
    with fetching(checkpoint.name):
        for settings in stated, carried | text:
            if kind := _known_config(settings):
                return kind.from_dict({key: value for key, value in settings.items() if key != "model_type"})
        return _stand_in_config(checkpoint.name, carried | text)


def outline(config: Any, dtype: torch.dtype) -> Any:
    """Return the language model on the meta device."""
    model = drop_towers(skeleton(config, dtype, trust_remote_code=False))
    if getattr(config, "stands_in", False):
        with torch.device("meta"):
            model.model.norm = FinalNorm(config.hidden_size, config.rms_norm_eps).to(dtype)
    return model


def _known_config(settings: Mapping[str, Any]) -> Any:
    """A model may have a type of its own and a known architecture, as Kimi K2 has DeepSeek-V3's."""
    kinds = [CONFIG_MAPPING[kind]] if (kind := settings.get("model_type")) in CONFIG_MAPPING else []
    for architecture in settings.get("architectures") or ():
        kinds.append(getattr(getattr(transformers, architecture, None), "config_class", None))
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return next((kind for kind in kinds if kind and any(kind in mapping for mapping in mappings)), None)


def _stand_in_config(name: str, stated: Mapping[str, Any]) -> Any:
    found = {key: next(filter(None, map(stated.get, (key, *others))), None) for key, others in _SYNONYMS.items()}
    sizes: dict[str, Any] = {key: value for key, value in found.items() if isinstance(value, int | float)}
    if missing := [key for key in _REQUIRED if key not in sizes]:
        raise DraftsmithError(
            f"transformers does not know {name}, and its config.json does not give {missing[0]}. Add it to a copy."
        )
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    sizes.setdefault("head_dim", width // heads)
    sizes.setdefault("intermediate_size", 3 * width)
    sizes.setdefault("max_position_embeddings", 2**20)
    sizes["num_attention_heads"] = heads = math.gcd(heads, width)  # A Llama's heads must divide its width.
    sizes["num_key_value_heads"] = math.gcd(heads, sizes.get("num_key_value_heads", heads))
    if has_experts := "num_local_experts" in sizes:
        sizes["intermediate_size"] = stated.get("moe_intermediate_size") or sizes["intermediate_size"]

    rope = dict(stated.get("rope_parameters") or stated.get("rope_scaling") or {})
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type")
    theta = rope.get("rope_theta") or stated.get("rope_theta") or 10_000.0
    rope = rope if rope["rope_type"] in ("linear", "llama3", "yarn") else {"rope_type": "default"}
    kept = {key: stated[key] for key in (*_CARRIED, *_LOGIT_KEYS) if key in stated}
    if base_width := stated.get("dim_model_base"):  # Under muP, logits shrink as the model is widened.
        kept["logits_scaling"] = width / base_width
    settings = {"bos_token_id": None, "eos_token_id": None} | sizes | kept
    settings |= {"rope_parameters": rope | {"rope_theta": theta}, "stands_in": stated.get("model_type") or "unknown"}
    return CONFIG_MAPPING["mixtral" if has_experts else "llama"].from_dict(settings)
