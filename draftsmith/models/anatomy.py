"""Facts about how a transformers model is built, for the code that plans, primes and exports around it."""

import re

import torch
from torch import Tensor, nn

from draftsmith.models.loading.multimodal import auto_class
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import splittable_heads


def family_of(lm: CausalLM) -> str:
    """Return transformers' name for the language model's architecture, such as `qwen3`."""
    return getattr(lm.config, "stands_in", None) or lm.config.model_type


def loading_class(lm: CausalLM) -> str:
    """Return the name of the transformers class that loads the model's checkpoint."""
    return auto_class(lm.model.config).__name__


def embedding_matrix(lm: CausalLM) -> Tensor:
    return lm.model.get_input_embeddings().weight


def scales_embeddings(lm: CausalLM) -> bool:
    """Whether the embedding multiplies its rows by a constant, as Gemma's does."""
    scale = torch.as_tensor(getattr(lm.model.get_input_embeddings(), "embed_scale", 1.0))
    return scale.is_meta or bool(scale != 1)  # Only a family that scales has such a buffer.


def normalises_queries(lm: CausalLM) -> bool:
    return any("q_norm" in name for name, _ in lm.layers[0].named_modules())


def mlp_output_projections(lm: CausalLM) -> list[nn.Linear]:
    """Return the last matrix of each layer's MLP.

    The list is empty unless all of them add straight to the residual stream, with no norm or multiplier in between.
    """
    found = [getattr(getattr(layer, "mlp", None), "down_proj", None) for layer in lm.layers]
    plain = not any(hasattr(layer, "post_feedforward_layernorm") for layer in lm.layers)
    plain &= getattr(lm.config, "residual_multiplier", 1) == 1
    linear = [projection for projection in found if type(projection) is nn.Linear]
    return linear if plain and len(linear) == len(found) else []


def tensor_parallel_sizes(lm: CausalLM) -> list[int]:
    """Return the numbers of ranks over which transformers can split the model."""
    heads = splittable_heads(lm.config) if lm.config.base_model_tp_plan else 1
    return [ranks for ranks in range(1, heads + 1) if heads % ranks == 0]


def is_sharded(lm: CausalLM, weight: str) -> bool:
    """Whether tensor parallelism splits the named weight. A family's plan may leave out its experts or its mixers."""
    plan, pattern = lm.config.base_model_tp_plan or {}, re.sub(r"\.\d+\.", ".*.", weight)
    return "wise" in (plan.get(pattern) or plan.get(pattern.rpartition(".")[0]) or "")


def shards_kv_cache(lm: CausalLM) -> bool:
    """Whether tensor parallelism splits the key projections, and with them the KV cache."""
    names = (name for name, _ in lm.layers.named_parameters("layers"))
    return any(is_sharded(lm, name) for name in names if re.search(r"\b(k|qkv|kv_b)_proj", name))
