"""DFlash, DSpark and DFlash2 as vLLM and SGLang load them, which is also how they are usually published."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from draftsmith.data.records.values import first_of
from draftsmith.formats.layouts.common import (
    SLIDING,
    Config,
    Exported,
    Imported,
    Reader,
    architectures_of,
    is_reduced,
    layer_config,
    layer_options,
    output_tensors,
    read_output,
    renamed,
    require,
    trained_tensors,
    widened,
    window_config,
)
from draftsmith.heads.methods.dflash import BlockHead
from draftsmith.heads.methods.dflash2 import DFlash2
from draftsmith.heads.methods.dspark import DSpark

# These map our tensor names to theirs.
_MARKOV = {
    "codebooks.previous.weight": "markov_head.markov_w1.weight",
    "codebooks.next.weight": "markov_head.markov_w2.weight",
    "confidence_head.": "confidence_head.proj.",
}
_SELECTOR = {
    "codebooks.previous.weight": "candidate_selector.predecessor_codebook",
    "codebooks.next.weight": "candidate_selector.successor_codebook",
    "hidden_projection.": "candidate_selector.hidden_projection.",
}


@dataclass(frozen=True)
class Variant:
    """One of the block drafters that other toolkits know."""

    method: str
    title: str  # as it stands in their class names
    architecture: str


PLAIN = Variant("dflash", "DFlash", "DFlashDraftModel")
BIASED = Variant("dspark", "DSpark", "Qwen3DSparkModel")
SELECTING = Variant("dflash2", "DFlash2", "DFlash2DraftModel")
VARIANTS = {variant.method: variant for variant in (PLAIN, BIASED, SELECTING)}


def variant_of(head: BlockHead) -> Variant:
    """DFlash with a bias from the previous token is DSpark, without the confidence."""
    return BIASED if getattr(head.options, "previous_token_rank", 0) else VARIANTS[head.name]


def block_layers(head: BlockHead, model_type: str = "qwen3") -> dict[str, Any]:
    """Unless `is_causal` says otherwise, engines make the windowed layers causal, and only those."""
    windows, causal = zip(*head.kinds, strict=True)
    config = layer_config(head, head.sizes, len(head.layers), model_type) | window_config(windows)
    is_stated = len(set(causal)) == 1 and (causal[0] or any(windows))
    return config | ({"is_causal": causal[0]} if is_stated else {})


def block_keys(head: BlockHead) -> dict[str, Any]:
    return {"mask_token_id": head.mask_token, "target_layer_ids": [tap - 1 for tap in head.taps]}


def variant_keys(head: BlockHead) -> dict[str, Any]:
    """Return the config keys that the head has beyond DFlash's."""
    options = head.options
    if isinstance(head, DFlash2):
        convolution = {"conv_kernel_size": options.conv_kernel_size, "conv_group_size": head.group}
        return convolution | {"selector_rank": head.codebooks.rank, "selector_top_k": head.top_k}
    if variant_of(head) != BIASED:
        return {}
    confident = isinstance(head, DSpark) and options.confidence
    return {
        "markov_rank": head.codebooks.rank if isinstance(head, DSpark) else options.previous_token_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": confident,
        "confidence_head_with_markov": confident,
        "sample_from_anchor": options.sample_from_anchor,  # readers differ in what its absence means
    }


def block_tensors(head: BlockHead, whole_vocabulary: bool = False) -> dict[str, Tensor]:
    """Return the tensors, with an output matrix unless that is the whole of the target's."""
    tensors = trained_tensors(head)
    tables: tuple[Tensor, Tensor] | None
    if "bias_in.weight" in tensors:  # an engine scales the bias with the logits
        tables = tensors.pop("bias_in.weight"), tensors.pop("bias_out.weight") / head.output.scale
    else:
        tables = head.codebooks.tables(head) if isinstance(head, DSpark | DFlash2) else None
    if tables:
        following = widened(tables[1], head) if whole_vocabulary else tables[1]
        tensors |= {"codebooks.previous.weight": tables[0], "codebooks.next.weight": following}
    own_output = not whole_vocabulary and (is_reduced(head) or head.options.train_output)
    return renamed(tensors, _SELECTOR if isinstance(head, DFlash2) else _MARKOV) | (
        output_tensors(head) if own_output else {}
    )


def write_block(head: BlockHead, whole_vocabulary: bool = False) -> Exported:
    """Use `whole_vocabulary` for an engine that has no map of draft tokens."""
    variant, keys = variant_of(head), block_keys(head) | variant_keys(head)
    config = {
        "architectures": [variant.architecture],
        **block_layers(head),
        "block_size": head.options.block_size,
        "num_target_layers": head.target_layers,
        # DSpark's keys lie at the top level, and DFlash's in a section.
        **(keys | {"dflash_config": block_keys(head)} if variant == BIASED else {"dflash_config": keys}),
    }
    if head.options.bare_matrices:  # Without this key, a converter to GGUF gives a drafter for Gemma its scale.
        config["input_embedding_scale"] = 1.0
    if is_reduced(head) and not whole_vocabulary:
        config["draft_vocab_size"] = len(head.vocabulary)
    return Exported(config, block_tensors(head, whole_vocabulary))


def reader(config: Config) -> Reader | None:
    return read_block if any(variant.title in architectures_of(config) for variant in VARIANTS.values()) else None


def read_block(config: Config, tensors: dict[str, Tensor]) -> Imported:
    """Read any of the variants. The tensors tell which it is."""
    keys = {**config, **(config.get("dflash_config") or {})}
    is_dspark, is_dflash2 = (any(name in tensors for name in names.values()) for names in (_MARKOV, _SELECTOR))
    theirs = {name: ours for ours, name in (_MARKOV if is_dspark else _SELECTOR).items()}
    tensors, own_output = read_output(renamed(tensors, theirs))
    options = {
        "block_size": keys["block_size"],
        "sample_from_anchor": bool(keys.get("sample_from_anchor", is_dspark)),
        "num_layers": keys["num_hidden_layers"],
        "taps": [layer + 1 for layer in keys["target_layer_ids"]],
        "mask_token_id": keys["mask_token_id"],
        "train_output": own_output,
        "bare_matrices": keys.get("input_embedding_scale", 1) == 1 and not keys.get("final_logit_softcapping"),
        **_attention_options(keys),
    }
    if is_dspark or is_dflash2:
        options |= {"factored": False, "rank": tensors["codebooks.previous.weight"].shape[1]}
    if is_dspark:
        require(keys.get("markov_head_type", "vanilla") == "vanilla", "a gated or recurrent Markov head")
        options["confidence"] = (weight := tensors.get("confidence_head.weight")) is not None
        if weight is not None:  # one that does not read the previous token's code has no weights for it
            tensors["confidence_head.weight"] = pad(
                weight, (0, keys["hidden_size"] + options["rank"] - weight.shape[1])
            )
    if is_dflash2:
        options |= {key: keys[key] for key in ("conv_kernel_size", "conv_group_size", "selector_top_k")}
    variant = BIASED if is_dspark else SELECTING if is_dflash2 else PLAIN
    return Imported(variant.method, layer_options({**config, "layer_types": None}) | options, tensors)


def _attention_options(keys: Config) -> dict[str, Any]:
    """As vLLM reads them: a sliding layer is causal unless the config says otherwise."""
    layers = list(range(keys["num_hidden_layers"]))
    sliding = [at for at, kind in enumerate(keys.get("layer_types") or ()) if kind == SLIDING]
    windowed, causal = sliding or layers * bool(keys.get("use_swa")), first_of(dict(keys), ("is_causal", "causal"))
    options: dict[str, Any] = {"causal_layers": sliding if causal is None else layers * bool(causal)}
    if windowed:
        options |= {"sliding_window": keys.get("swa_window_size") or keys["sliding_window"], "window_layers": windowed}
    return options
