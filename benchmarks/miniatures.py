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
_GLM_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
_GLM_ROPE["rope_parameters"]["partial_rotary_factor"] = 0.5
_SPECIAL: dict[str, dict[str, Any]] = {
    "apertus1p5_text": {"vocab_size": 266_752, "hidden_size": 32, "head_dim": 8},
    "bailing_hybrid": {"num_group": 1, "n_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 257}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 256, "<image>": 257}},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"intermediate_size": 64, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "glm4v_moe_text": _GLM_ROPE | {"head_dim": 128},
    "glm4v_text": _GLM_ROPE,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hunyuan_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8] * 4}},
    "granitemoehybrid": _MAMBA | {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "step3p5": {"sliding_window": REACH},
    "zamba": {"num_hidden_layers": 6, "layers_block_type": ["linear_attention", "hybrid"] * 3},
}
_NEEDED = {"head_dim": 64, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_NEEDED |= {"n_shared_experts": 1, "moe_intermediate_size": 16}  # where a default config leaves them empty
_TEXT_WIDTHS = "out_hidden_size", "text_hidden_size", "adapter_in_dim"  # of a tower's output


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
    for part in (settings.get(name) for name in config.sub_configs if "text_config" in settings):
        for key in (key for key in _TEXT_WIDTHS if hasattr(part, key)):
            setattr(part, key, settings["text_config"].hidden_size)
    special = _SPECIAL.get(config.model_type, {})
    depth = {"num_hidden_layers": len(special["layer_types"])} if "layer_types" in special else {}
    return {key: size for key, size in _NEEDED.items() if full.get(key, 0) is None} | settings | depth | special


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
