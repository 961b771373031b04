"""A target whose layers are split over the ranks of `torchrun`, by transformers' tensor parallelism."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from draftsmith.errors import DraftsmithError


def splitting(name: str, config: Any, ranks: int) -> dict[str, Any]:
    """The arguments of `from_pretrained`."""
    from transformers.distributed import DistributedConfig

    if ranks != (launched := int(os.environ.get("WORLD_SIZE", 1))):
        raise DraftsmithError(
            f"A tensor-parallel size of {ranks} needs that many processes, not {launched}. "
            f"Start it with `torchrun --nproc-per-node {ranks} -m draftsmith`."
        )
    config = config.get_text_config()
    if not config.base_model_tp_plan:
        raise DraftsmithError(f"transformers has no tensor-parallel plan for {name}. Use --device-map auto.")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks:
        raise DraftsmithError(f"The {heads} key heads of {name} cannot be split over {ranks} ranks. Choose a divisor.")
    return {"distributed_config": DistributedConfig(tp_size=ranks)}


def replicate_vocabulary(model: Any) -> None:
    """Give every rank the whole embedding and output layer, so that a head that borrows them waits for no other."""
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    whole: dict[int, nn.Parameter] = {}  # so that tied weights stay tied
    for side in "input", "output":
        split, fresh = (getattr(each, f"get_{side}_embeddings")() for each in (model, blank))
        if not hasattr(split.weight, "full_tensor"):
            continue
        for key, weight in split.named_parameters():
            if id(weight) not in whole:
                whole[id(weight)] = nn.Parameter(weight.full_tensor(), requires_grad=False)
            setattr(fresh, key, whole[id(weight)])
        for key, buffer in split.named_buffers():
            setattr(fresh, key, buffer)
        getattr(model, f"set_{side}_embeddings")(fresh)
