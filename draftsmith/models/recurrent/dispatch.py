"""Diverting a family's convolution and scan, for which transformers has no interface like that of attention.

The functions in the family's module are replaced by ones that pass straight through, except inside a layer that was
handed an `Attention`. Long chains still end in the stock ones, and so in fla's, mamba-ssm's or causal-conv1d's kernels
where those are installed.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.models.attention.interface import Attention
from draftsmith.models.recurrent.convolution import Convolution
from draftsmith.models.recurrent.scan import DeltaRule, Mamba2, Scan

_running: ContextVar[tuple[Attention, nn.Module] | None] = ContextVar("layer", default=None)
_DIVERTED = "diverted_by_draftsmith"


def divert_mixers(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        families = {sys.modules.get(type(part).__module__) for part in layer.modules()}
        found = [(family, name) for family in families for name in _HANDLERS if hasattr(family, name)]
        for family, name in found:
            if not hasattr(stock := getattr(family, name), _DIVERTED):
                setattr(family, name, _diverted(stock, _HANDLERS[name]))
        if found and _enter not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_enter, with_kwargs=True)
            layer.register_forward_hook(_leave, always_call=True)


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Gradient checkpointing runs a layer again without its hooks, long after its pass has ended."""
    return nullcontext(), _as_in(_running.get())


@contextmanager
def _as_in(running: tuple[Attention, nn.Module] | None) -> Iterator[None]:
    token = _running.set(running)
    try:
        yield
    finally:
        _running.reset(token)


def _enter(layer: nn.Module, _: Any, keywords: dict[str, Any]) -> None:
    attention = keywords.get("attention")
    _running.set(None if attention is None else (attention, layer))


def _leave(*_: Any) -> None:
    _running.set(None)


def _diverted(stock: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        return handler(stock, *arguments, **keywords) if _running.get() else stock(*arguments, **keywords)

    setattr(kernel, _DIVERTED, True)
    return kernel


def _mix(call: Convolution | Scan) -> Tensor:
    """[tokens, ...]. A chain is committed as it is computed, and a tree's nodes are kept until one path is."""
    running, shape = _running.get(), call.shape
    assert running is not None
    attention, module = running
    layer, layout = attention.name(module), attention.layout(shape.device)
    if (pool := attention.states(layer, shape)) is None:
        return layout.pack([call.chunked(group, None)[0] for group in layout.groups])

    states, slots = pool.layers[layer], layout.slots
    layout.begin(states)
    if not layout.is_short:
        results = []
        for group in layout.groups:
            outputs, final = call.chunked(group, states[slots[group.rows]])
            assert final is not None
            states.index_copy_(0, slots[group.rows], final)
            results.append(outputs)
        return layout.pack(results)
    if layout.packing.width == 1 and not layout.is_tree:
        outputs, final = call.step(states.index_select(0, slots))
        states.index_copy_(0, slots, final)
        return outputs
    earlier = pool.tentative[layer] if layout.metadata.earlier else None
    outputs, nodes = call.tree(layout, states.index_select(0, slots), earlier)
    if layout.is_tree:
        pool.tentative[layer] = nodes
    else:
        nodes.advance(states, slots, layout.last)
    return layout.packing.pack(outputs)


def _convolution(
    stock: Callable[..., Any],
    hidden_states: Tensor,  # [1, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    return _mix(Convolution(stock, hidden_states.squeeze(0).T, weight, bias, activation, dilation)).T[None]


def _delta_rule(
    stock: Callable[..., Any], *qkv: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    inputs = [tensor.squeeze(0) for tensor in (*qkv, g, beta)]
    return _mix(DeltaRule(stock, inputs, use_qk_l2norm_in_kernel)).to(qkv[0].dtype).contiguous()[None], None


def _mamba2(
    stock: Callable[..., Any],
    hidden_states: Tensor,  # [1, tokens, heads, head size]
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (torch.nn.functional.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    outputs = _mix(Mamba2(stock, [tensor.squeeze(0) for tensor in (hidden_states, step, B, C)], A, chunk_size))[None]
    return (outputs if D is None else outputs + D[:, None] * hidden_states).contiguous()


_HANDLERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
