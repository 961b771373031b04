"""The passes that try a fast path, and the trials on random numbers that stay sharp in half precision.

Over many layers, bfloat16's rounding may move a model's logits as far as a lost mask does. But the result of one
kernel on random inputs is within a hundredth of float32's, and a fault moves it many times further.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions, Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.attention.pool import CacheShapes, KVPool, Plane, pages_for
from draftsmith.models.fast_paths.capture import Capturer
from draftsmith.models.model import CausalLM
from draftsmith.models.sizes import Sizes

Forward = Callable[[Tensor, Attention], Tensor]  # from packed tokens to a row for each of them, or of the last three

TOKENS = [3, 1, 4, 1, 5, 2]
LONG_CONTEXT = 140  # tokens before them, so that a kernel meets several pages, whole blocks and split keys
_REACH = 100  # of a window in a trial, so that the long context outgrows it
_ONE_KERNEL = 0.03  # the relative error allowed in any one token


def trial_tokens(context: int) -> list[int]:
    return [TOKENS[at * at % 7 % 6] for at in range(context)] + TOKENS


def ordinary(tokens: Tensor, model: Any) -> Tensor:
    """The model's ids for a trial's tokens. The lowest ids are often special ones, on which rounding grows manyfold."""
    size = model.get_output_embeddings().weight.shape[0]
    return size // 32 + tokens * max(1, size // 256)


@torch.inference_mode()
def through_a_tree(
    forward: Forward, pool: KVPool, tokens: Sequence[int], device: torch.device, triton: bool, captured: bool = False
) -> Tensor:
    """What `forward` gives for `tokens`, when they take the way that a decoder's do.

    That is a ragged prefill, a tree with a wrong branch first, a commit of the right one, and one more pass. `pool` is
    new, and has two slots.
    """
    *prompt, first, second, third = tokens
    pages, known = pages_for(max(len(prompt), len(TOKENS)) + 3), len(prompt)
    table = [range(2 * pages, 0, -2), range(1, 2 * pages, 2)]
    pool.grow(1 + 2 * pages)

    def tensor(values: Any) -> Tensor:
        return torch.tensor(values, device=device)

    empty = KVCache(pool, Context.of(table, [0, 0], device), triton)
    nodes, lengths = tensor([0] * 6), tensor([0, 0])
    cache = empty.at(Context(empty.context.table, lengths, slots=empty.context.slots))
    visible = tensor([[1, 0, 0], [0, 1, 0], [0, 1, 1]]).bool().expand(2, -1, -1)
    depths = tensor([[0, 0, 1]] * 2)

    def verify() -> Tensor:
        return forward(nodes, cache.tree(visible, depths))

    # It is captured with other tokens and lengths than it is replayed with.
    replay: Callable[[], Tensor] = Capturer(device)(verify) if captured else verify
    prefilled = forward(tensor([*TOKENS[::-1], *prompt]), empty.chain(Packing([6, known], device)))[-known:]
    nodes[3:], lengths[:] = tensor([2, first, second]), tensor([6, known])
    in_tree = replay()[-2:].clone()
    cache.commit(tensor([[1, 2]] * 2))
    pool.commit_states(tensor([0, 1]), tensor([2, 2]))
    second_alone = empty.at(Context.of(table[1:], [known + 2], device, slots=tensor([1])))
    return torch.cat([prefilled, in_tree, forward(tensor([third]), second_alone.chain(Packing([1], device)))])


@torch.inference_mode()
def attention_agrees(lm: CausalLM, triton: bool) -> bool:
    """For each kind of attention layer in `lm`. One key counts for little in a long context, so short ones run too."""
    probe = _Kinds(AttentionMetadata(Packing([1], lm.device)))
    lm(torch.zeros(1, dtype=torch.long, device=lm.device), probe)
    layers = map(_RandomLayer, probe.kinds)
    return all(layer.agrees(trial_tokens(context), triton) for layer in layers for context in (0, LONG_CONTEXT))


@torch.inference_mode()
def states_agree(lm: CausalLM) -> bool:
    """A commit must take the recurrent states at least halfway to where a prefill of the same tokens puts them.

    Only the first convolution and scan are compared, since rounding has had no layers in which to grow.
    """
    if not lm.cache_shapes.states:
        return True

    def after(tokens: Sequence[int]) -> list[list[Tensor]]:
        """The states before each of the trial's three passes."""
        pool, seen = lm.new_pool(2), []

        def forward(packed: Tensor, attention: Attention) -> Tensor:
            seen.append([states[1].float().clone() for states in list(pool.states.layers.values())[:2]])
            return lm(ordinary(packed, lm.model), attention).hidden

        through_a_tree(forward, pool, tokens, lm.device, lm.triton)
        return seen

    (_, before, committed), (_, prefilled, _) = after(TOKENS), after([*TOKENS[:-1], 0, 0, 0])
    states = zip(before, committed, prefilled, strict=True)
    return all(bool(2 * (ours - right).norm() <= (old - right).norm()) for old, ours, right in states)


@torch.inference_mode()
def elementwise_agrees(lm: CausalLM) -> bool:
    """The Triton kernels of the fused layers, at the sizes of `lm`."""
    from draftsmith.kernels import elementwise  # Triton is installed only beside CUDA

    sizes, generator, epsilon = Sizes.of(lm), torch.Generator().manual_seed(0), 0.1
    count, size = sizes.heads + sizes.kv_heads, sizes.head_size

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(lm.device, lm.dtype)

    stream, update, gain = random(3, sizes.width), random(3, sizes.width), random(sizes.width)
    total, gate_up = stream.float() + update, random(3, 2 * sizes.intermediate)
    summed, normed = elementwise.add_rms_norm(stream, update, gain, epsilon)
    gate, up = gate_up.float().chunk(2, 1)
    heads, cos, sin = random(3, count, size), random(3, 1, size), random(3, 1, size)
    gains = random(count, size) if hasattr(lm.layers[0].self_attn, "q_norm") else None
    scaled = heads.float() if gains is None else rms_norm(heads.float(), [size], eps=epsilon) * gains
    return (
        _close(summed, total)
        and _close(normed, rms_norm(total, [sizes.width], eps=epsilon) * gain)
        and _close(elementwise.swiglu(gate_up), silu(gate) * up)
        and _close(elementwise.rotate(heads, cos, sin, gains, epsilon), scaled * cos + scaled.roll(size // 2, -1) * sin)
    )


def _close(found: Tensor, expected: Tensor) -> bool:
    errors = (found.to(expected) - expected).flatten(1).norm(dim=1)
    return bool((errors <= _ONE_KERNEL * expected.flatten(1).norm(dim=1)).all())


@dataclass(frozen=True)
class _Kind:
    heads: int
    keys: Plane
    values: Plane
    options: AttentionOptions  # without the sinks, which differ from layer to layer
    has_sinks: bool


class _Kinds(Attention):
    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self.kinds: dict[_Kind, None] = {}

    def __call__(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, *given: Any) -> Tensor:
        (options,) = given
        trial = AttentionOptions(
            window=options.window and min(options.window, _REACH),
            chunk=options.chunk and min(options.chunk, _REACH),
            scale=1.5 * key.shape[3] ** -0.5,  # not the default, and small enough for every key to count
            softcap=options.softcap and 3.0,  # low enough to matter
        )
        self.kinds[_Kind(query.shape[1], Plane.of(key), Plane.of(value), trial, options.sinks is not None)] = None
        return super().__call__(layer, query, key, value, options)


class _RandomLayer:
    """A token's query, key and value are random, and depend on the token and its position as a model's do."""

    def __init__(self, kind: _Kind) -> None:
        self.kind, generator = kind, torch.Generator().manual_seed(0)
        keys, values = kind.keys, kind.values

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(keys.device, keys.dtype)

        shapes = (kind.heads, keys.size), (keys.heads, keys.size), (values.heads, values.size)
        self.by_token = [random(max(TOKENS) + 1, *shape).sign() for shape in shapes]
        self.by_position = [random(LONG_CONTEXT + 2 * len(TOKENS), *shape) for shape in shapes]
        self.options = replace(kind.options, sinks=random(kind.heads) if kind.has_sinks else None)

    def agrees(self, tokens: list[int], triton: bool) -> bool:
        """Through the cache, and as a whole sequence, which is how training reads a target."""
        kind, device = self.kind, self.kind.keys.device
        pool = KVPool(CacheShapes({0: (kind.keys, kind.values)}), 2)
        whole = Attention(AttentionMetadata(Packing([len(TOKENS), len(tokens)], device)), triton=triton)
        uncached = self._forward(torch.tensor(TOKENS + tokens, device=device), whole)[len(TOKENS) :]
        expected = self._dense(torch.tensor(tokens, device=device))
        cached = through_a_tree(self._forward, pool, tokens, device, triton)
        return _close(cached, expected) and _close(uncached, expected)

    def _inputs(self, tokens: Tensor, positions: Tensor) -> list[Tensor]:  # [heads, tokens, head size] each
        tables = zip(self.by_token, self.by_position, strict=True)
        return [(signs[tokens] * numbers[positions]).transpose(0, 1) for signs, numbers in tables]

    def _forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        query, key, value = self._inputs(tokens, attention.positions)
        return attention(0, query[None], key[None], value[None], self.options)[0]

    def _dense(self, tokens: Tensor) -> Tensor:
        """Causal attention by its definition, in float32."""
        options, at = self.options, torch.arange(len(tokens), device=tokens.device)
        query, key, value = (
            tensor.float().repeat_interleave(self.kind.heads // len(tensor), 0) for tensor in self._inputs(tokens, at)
        )
        scores, sees = query @ key.mT * (options.scale or 1), at <= at[:, None]
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        if options.chunk:
            sees &= at // options.chunk == at[:, None] // options.chunk
        elif options.window:
            sees &= at > at[:, None] - options.window
        weights = scores.exp() * sees
        sinks = 0 if options.sinks is None else options.sinks.float().exp()[:, None, None]
        return (weights / (weights.sum(dim=2, keepdim=True) + sinks) @ value).transpose(0, 1)
