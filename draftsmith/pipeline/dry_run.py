"""`train --dry-run`: the plan in words. Nothing is trained or written."""

from collections.abc import Iterable
from contextlib import nullcontext

import psutil
import torch
from torch import Tensor

from draftsmith.data.chat import ChatFormat
from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading import Target, dtype_name, load_target
from draftsmith.pipeline.folder import RunFolder
from draftsmith.pipeline.plan import (
    caches_features,
    check_serving,
    expected_tokens,
    feature_bytes,
    free_bytes,
    size,
    survey_data,
)
from draftsmith.pipeline.timing import Rates, time_rates
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_CHECKPOINT_BYTES = 12  # of a trained parameter: its fp32 weight and Adam's two moments
_TRAINING_BYTES = 16  # and its gradient
_LIVE_LOGITS = 8  # tensors of one chunk's size that exist at once
_LAYER_ACTIVATIONS = 24  # floats that a layer keeps for backward, per token and unit of width


def describe_plan(recipe: Recipe) -> dict[str, str]:
    folder = RunFolder(recipe)
    folder.check({})
    target = load_target(recipe.target, recipe.loading.shapes_only())
    with torch.device("meta") if not recipe.init_from else nullcontext():
        trainee = Trainee(recipe, target)
    survey = survey_data(recipe, ChatFormat(target.tokenizer, recipe.chat), target.lm.context_length)
    memory = _memory(recipe, target, trainee)
    rates, untimed = _timing(recipe, sum(memory.values()))

    data, trained = recipe.data, _count(trainee.trained().values())
    tokens = expected_tokens(recipe, survey, rates, ranks=1)
    features, cache = tokens and tokens * feature_bytes(trainee), Store(target, data.cache_dir).root.parents[1]
    cached = caches_features(recipe, features, free_bytes(cache))
    checkpoints = (recipe.train.keep_checkpoints + 2) * trained * _CHECKPOINT_BYTES  # with the best and the next
    prompts = ", ".join(source.path for source in data.sources) or "self-written prompts"
    rows = f"{survey.rows:,} rows" if survey.rows else "an open number of rows"
    return {
        "Target": f"{recipe.target}: {_count(target.lm.parameters()):,} parameters in {dtype_name(target.lm.dtype)}",
        "Drafter": f"{recipe.method}: {trained:,} trained parameters, into {folder.path}",
        "Serving": check_serving(recipe, target),
        "Data": f"{prompts}: {rows}, with the {data.answers}'s answers",
        "Tokens": f"up to {tokens:,}" if tokens else "not known in advance; data.rows would fix them",
        "Memory": f"about {size(sum(memory.values()))} on each device: "
        + ", ".join(f"{part} {size(count)}" for part, count in memory.items()),
        "Disk": f"checkpoints {size(checkpoints)}; features {size(features) if features else 'of unknown size'}, "
        + (f"cached in {cache}" if cached else "computed online instead")
        + f" ({size(free_bytes(cache))} free)",
        "Time": _hours(recipe, tokens, rates, cached) if rates else f"not timed: {untimed}",
    }


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _memory(recipe: Recipe, target: Target, trainee: Trainee) -> dict[str, float]:
    lm, config, train = target.lm, target.lm.config, recipe.train
    packed_copy = 1.5 if recipe.loading.torch_device().type == "cpu" else 1
    heads = config.num_attention_heads
    kv_width = getattr(config, "num_key_value_heads", heads) * (getattr(config, "head_dim", None) or lm.width // heads)
    sequence = min(recipe.data.max_length, 2 * recipe.data.max_new_tokens)
    kv_cache = 2 * config.num_hidden_layers * kv_width * lm.dtype.itemsize * recipe.data.batch_size * sequence
    frozen = _count(weight for weight in trainee.drafter.parameters() if not weight.requires_grad)
    per_token = sum(
        model.width
        * (len(model.layers) + _LAYER_ACTIVATIONS * (1 if train.gradient_checkpointing else len(model.layers)))
        for model in trainee.language_models()
    )
    activations = per_token * min(train.micro_batch_tokens, train.batch_tokens)
    return {
        "target": _count(lm.parameters()) * lm.dtype.itemsize * packed_copy,
        "KV cache": kv_cache,
        "drafter and optimiser": _count(trainee.trained().values()) * _TRAINING_BYTES + frozen * 4,
        "activations": 4 * (activations + _LIVE_LOGITS * train.chunk_tokens * lm.vocab_size),
    }


def _timing(recipe: Recipe, memory: float) -> tuple[Rates | None, str]:
    """The rates, or else why there are none."""
    device = recipe.loading.torch_device()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if memory > free and not (recipe.loading.device_map or recipe.loading.quantization):
        return None, f"the run does not fit in the {size(free)} that {device} has free"
    try:
        return time_rates(Trainee(recipe, load_target(recipe.target, recipe.loading))), ""
    except DraftsmithError as error:
        return None, str(error)


def _hours(recipe: Recipe, tokens: int | None, rates: Rates, cached: bool) -> str:
    pace = f"writing {rates.write:,.0f} and training {rates.train:,.0f} tokens/s on one device"
    if recipe.minutes:
        return f"{recipe.minutes / 60:.2f} hours as asked, {pace}"
    if not tokens:
        return pace
    train = recipe.train
    seen = tokens * train.epochs if train.steps is None else train.steps * train.batch_tokens
    writes = recipe.data.answers == "target"
    read = seen if not cached else 0 if writes else min(seen, tokens)
    seconds = writes * tokens / rates.write + read / rates.read + seen / rates.train
    return f"about {seconds / 3600:.2f} hours, {pace}"
