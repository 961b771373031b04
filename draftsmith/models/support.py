"""Decides by trial what a model supports: paged tree attention at all, then each faster way through it.

Every trial must reproduce the logits of the model's own forward pass, on the device where it will run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import DraftsmithError, first_line
from draftsmith.models import attention
from draftsmith.models.capture import Capturer
from draftsmith.models.linears import Precision, pack_linears
from draftsmith.models.metadata import Context
from draftsmith.models.model import CausalLM
from draftsmith.models.packing import Packing
from draftsmith.models.pool import pages_for
from draftsmith.progress import warn

_TOKENS = [3, 1, 4, 1, 5, 2]
_CONTEXT_FOR_TRITON = 140  # tokens before them, so that the kernel meets several pages, whole blocks and split keys
_EXACT, _ROUNDED = 1e-3, 0.2  # relative errors of the logits


def check_architecture(name: str, config: Any) -> None:
    """Refuse, before its weights are fetched, a model that its config already rules out."""
    if config.is_encoder_decoder:
        raise DraftsmithError(f"{name} is an encoder-decoder model. Choose a decoder-only language model.")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise _refusal(name, config, f"has {', '.join(sorted(others))} layers, whose state cannot be rolled back")


@torch.inference_mode(False)
@torch.no_grad()
def adopt(name: str, model: Any, kind: Callable[[Any], CausalLM] = CausalLM) -> CausalLM:
    """Wrap `model`, or refuse it. On CUDA it attends through the Triton kernel, if that passes too."""
    if getattr(model, "_is_stateful", False):  # how older releases mark recurrent models
        raise _refusal(name, model.config, "has recurrent layers, whose state cannot be rolled back")
    if not model._can_set_attn_implementation():
        raise _refusal(name, model.config, "does not use transformers' attention interface, which draft trees need")
    if model.device.type == "meta":
        return kind(model)

    model.set_attn_implementation("eager")  # the only one that applies every family's soft cap and sinks
    tokens = _trial_tokens(model)
    expected = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -3:].float()
    if not expected.isfinite().all():
        raise DraftsmithError(non_finite_logits(name, model.dtype))
    lm = kind(model)
    lm.stock_logits = expected
    lm.tolerance = _EXACT if lm.dtype == torch.float32 and not getattr(model, "is_quantized", False) else _ROUNDED
    try:
        agrees = _agrees(lm)
    except TypeError as error:
        raise _refusal(name, model.config, "does not pass extra arguments on to its attention function") from error
    if not agrees:
        raise _refusal(name, model.config, "gives other logits under tree attention than in its own forward pass")
    lm.triton = all(attention.supports_triton(weight.device) for weight in model.parameters())
    if lm.triton and (problem := _problem(lm)):
        lm.triton = False
        run_eagerly(lm, f"The Triton attention kernel {problem}")
    return lm


def speed_up(lm: CausalLM, precision: Precision) -> None:
    """Give a frozen model its fused layers and prepacked linear ones."""
    lm.tune(precision)
    if precision != "exact":
        lm.tolerance = _ROUNDED
    # An int8 drafter is not meant to agree, and a model that was never adopted has nothing to agree with.
    if lm.fused and precision != "int8" and lm.stock_logits is not None and (problem := _problem(lm)):
        lm.fused = None
        pack_linears(lm, precision)
        run_eagerly(lm, f"The fused path through the layers {problem}")


def can_capture(lm: CausalLM) -> bool:
    """Tried once for each model."""
    if lm.capturable is None and (problem := _problem(lm, Capturer(lm.device))):
        run_eagerly(lm, f"A captured pass {problem}")
    lm.capturable = lm.capturable is not False
    return lm.capturable


def run_eagerly(lm: CausalLM, cause: str) -> None:
    if lm.capturable is not False:
        warn(f"{cause}. This {lm.config.model_type} model runs eagerly instead, with the same output but more slowly.")
    lm.capturable = False


def non_finite_logits(name: str, dtype: torch.dtype) -> str:
    remedy = "Its range is too small for some models: try --dtype bfloat16 or float32."
    return f"{name} gave logits that are not finite in {str(dtype).removeprefix('torch.')}. " + (
        remedy if dtype == torch.float16 else "Check that its weights are intact."
    )


def _trial_tokens(model: Any) -> list[int]:
    room = (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31) - 2 * len(_TOKENS)
    context = min(room, _CONTEXT_FOR_TRITON) if attention.supports_triton(model.device) else 0
    return [_TOKENS[at * at % 7 % 6] for at in range(context)] + _TOKENS


def _problem(lm: CausalLM, capture: Capturer | None = None) -> str | None:
    try:
        return None if _agrees(lm, capture) else "gives other logits than the stock forward pass"
    except Exception as error:  # noqa: BLE001  # a compiler or a driver may raise anything
        return f"failed ({first_line(error)})"


@torch.inference_mode()
def _agrees(lm: CausalLM, capture: Capturer | None = None) -> bool:
    """A ragged prefill, a tree with a wrong branch first, a commit of the right one, and one more pass."""
    assert lm.stock_logits is not None
    device, pool, (*prompt, first, second, third) = lm.device, lm.new_pool(), _trial_tokens(lm.model)
    pages, known = pages_for(len(prompt) + 3), len(prompt)
    table = [range(2 * pages, 0, -2), range(1, 2 * pages, 2)]
    pool.grow(1 + 2 * pages)

    def tensor(values: Any) -> Tensor:
        return torch.tensor(values, device=device)

    empty = attention.KVCache(pool, Context.of(table, [0, 0], device), lm.triton)
    nodes, lengths = tensor([0] * 6), tensor([0, 0])
    cache = empty.at(Context(empty.context.table, lengths))
    visible = tensor([[1, 0, 0], [0, 1, 0], [0, 1, 1]]).bool().expand(2, -1, -1)
    depths = tensor([[0, 0, 1]] * 2)

    def verify() -> Tensor:
        return lm.output(lm(nodes, cache.tree(visible, depths)).hidden)

    # It is captured with other tokens and lengths than it is replayed with.
    replay: Callable[[], Tensor] = capture(verify) if capture else verify
    lm(tensor([*_TOKENS[::-1], *prompt]), empty.chain(Packing([6, known], device)))
    nodes[3:], lengths[:] = tensor([2, first, second]), tensor([6, known])
    in_tree = replay()[4:].clone()
    cache.commit(tensor([[1, 2]] * 2))
    after = lm(tensor([third]), empty.at(Context.of(table[1:], [known + 2], device)).chain(Packing([1], device)))
    logits = torch.cat([in_tree, lm.output(after.hidden)]).to(lm.stock_logits)
    return bool((logits - lm.stock_logits).norm() <= lm.tolerance * lm.stock_logits.norm())


def _refusal(name: str, config: Any, reason: str) -> DraftsmithError:
    return DraftsmithError(
        f"{name} ({config.model_type}) {reason}. Choose a decoder-only model with full or sliding-window attention."
    )
