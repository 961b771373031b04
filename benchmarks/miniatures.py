"""A tiny config for any architecture of transformers, made from its default one.

Heads keep their real sizes, on which rotary sections and much else depend. Windows, chunks and the like become a few
tokens, so that a short text crosses them.
"""

import re
from typing import Any

from transformers import CONFIG_MAPPING

from tests import tiny

LAYERS, HEADS, REACH = 4, 4, 8

# By the end of a key. A size is only ever lowered.
_SIZES = {
    r"vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"intermediate_size(_mlp)?|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|dff|n_inner|mlp_dim|ff_dim|d_inner": 64,
    r"num_(local_|routed_)?experts|n_routed_experts|zero_expert_num": 4,
    r"experts_per_tok(en)?|top_k_experts|moe_k|moe_topk|moe_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_groups": 1,
    r"lora_rank|hidden_size_per_layer_input|d_state|state_size": 16,
    r"linear_num_(key_|value_)?heads": 2,
    r"sliding_window(_size)?|window_size|chunk_size|floor_scale|index_topk": REACH,
    r"max_position_embeddings|n_positions": 4096,
    r"^depth": 2,
}
_LAYER_COUNTS = "num_hidden_layers", "num_layers", "n_layers", "n_layer", "decoder_layers", "encoder_layers"
_HEAD_COUNTS = "num_attention_heads", "num_heads", "n_heads", "n_head", "decoder_attention_heads", "attention_heads"
_WIDTHS = "hidden_size", "d_model", "n_embd", "emb_dim"

# What the rules do not get right, and kinds of layers that a family's default config leaves out.
_MIXED = ["linear_attention", "full_attention"] * 2
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": "auto"}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": _MAMBA | {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def miniature(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_settings(kind()))


def _settings(config: Any, is_text: bool = True) -> dict[str, Any]:
    full = config.to_dict()
    settings = _fewer_layers(full) | _narrower(full)
    for key, value in full.items():
        small = next((size for pattern, size in _SIZES.items() if re.search(f"({pattern})$", key)), None)
        if small and type(value) is int and key not in settings and (is_text or "window" not in key):
            settings[key] = min(value, small)
        elif small and isinstance(value, list) and value and type(value[0]) is int:
            settings[key] = [min(each, small) for each in settings.get(key, value)]
        elif key.endswith("_token_id") and key[:3] in ("bos", "eos", "pad"):
            settings[key] = int(key[:3] != "bos")
    settings |= {key: value for key, value in {"is_decoder": True, "initializer_range": 0.05}.items() if key in full}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            text = config.get_text_config() in (part, part.get_text_config())
            settings[name] = type(part)(**_settings(part, text))
    return settings | _SPECIAL.get(config.model_type, {})


def _fewer_layers(full: dict[str, Any]) -> dict[str, Any]:
    """One of every kind, and the last."""
    counts = [key for key in _LAYER_COUNTS if type(full.get(key)) is int]
    if not counts or (total := full[counts[0]]) <= LAYERS:
        return {}
    lists = {key: value for key, value in full.items() if isinstance(value, list) and len(value) == total}
    firsts = {tuple(str(each[layer]) for each in lists.values()): layer for layer in reversed(range(total))}
    kept = sorted({*sorted(firsts.values())[:6], total - 1})
    kept = sorted([*kept, *[layer for layer in range(total) if layer not in kept][: max(0, LAYERS - len(kept))]])
    return dict.fromkeys(counts, len(kept)) | {key: [each[layer] for layer in kept] for key, each in lists.items()}


def _narrower(full: dict[str, Any]) -> dict[str, Any]:
    counts, widths = ([key for key in keys if type(full.get(key)) is int] for keys in (_HEAD_COUNTS, _WIDTHS))
    if not (counts and widths):
        return {}
    heads, width = full[counts[0]], full[widths[0]]
    size = width // heads if width % heads == 0 and not full.get("head_dim") else min(64, full.get("head_dim") or 64)
    size = full["head_dim"] if full.get("head_dim") == width / heads else size
    settings = dict.fromkeys(counts, HEADS) | dict.fromkeys(widths, HEADS * size)
    if type(shared := full.get("num_key_value_heads")) is int:
        settings["num_key_value_heads"] = HEADS if shared >= heads else HEADS // 2
    return settings
