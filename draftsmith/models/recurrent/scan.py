"""Gated DeltaNet, KDA and Mamba-2 as one recurrence over a state S [key size, value size] in each head:

    S ← exp(g)·S,   u = β·(v − Sᵀk),   S ← S + k·uᵀ,   output Sᵀq.

Mamba-2 has u = v, and KDA a decay g for each channel of the key. Unrolled from the committed state S₀, with G the sum
of g along a node's path, node i has

    Sᵢ = exp(Gᵢ)·S₀ + Σ exp(Gᵢ − Gⱼ)·kⱼ·uⱼᵀ,   over the nodes j of its path.

That is the chunked form of Yang et al. (arXiv 2412.06464), with a tree's ancestors in place of the causal triangle. So
a whole tree is a few small products and one triangular solve, and no state exists for any node or branch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftsmith.models.recurrent.layout import Group, Layout
from draftsmith.models.recurrent.states import StateShape, Tentative

_SMALLEST_CHUNK = 64


@dataclass(frozen=True, slots=True)
class _Terms:
    """Each is fp32 [batch, heads, nodes, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor  # g: [..., 1 or key size]
    rate: Tensor | None  # β: [..., 1]


@dataclass(frozen=True, slots=True)
class _Nodes:
    """A tree's k, u, g and G, each [batch, heads, tentative nodes, ...]."""

    keys: Tensor
    updates: Tensor
    decays: Tensor
    totals: Tensor
    barred: Tensor  # [batch, 1, new nodes, tentative nodes]

    def advance(self, states: Tensor, slots: Tensor, last: Tensor) -> None:
        rows = torch.arange(len(last), device=last.device)
        total = self.totals[rows, :, last][:, :, None]
        keys = self.keys * (total - self.totals + self.barred[rows, :, last][..., None]).exp()
        advanced = states.index_select(0, slots).mul_(total.mT.exp())
        advanced.flatten(0, 1).baddbmm_(keys.mT.flatten(0, 1), self.updates.flatten(0, 1))
        states.index_copy_(0, slots, advanced)


@dataclass(frozen=True)
class Scan(ABC):
    """One call of a family's chunked kernel, which is `stock`."""

    stock: Callable[..., Any]
    inputs: Sequence[Tensor]  # each [tokens, ...]. Where all are zero, the state stays as it is

    @property
    @abstractmethod
    def shape(self) -> StateShape: ...

    @abstractmethod
    def chunked(self, group: Group, states: Tensor | None) -> tuple[Tensor, Tensor | None]: ...

    @abstractmethod
    def _terms(self, inputs: Sequence[Tensor]) -> _Terms:
        """From `inputs` as [batch, nodes, ...]."""

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        terms = self._terms([tensor[:, None] for tensor in self.inputs])
        states.mul_(terms.decay.mT.exp())
        update = terms.value if terms.rate is None else terms.rate * (terms.value - terms.key @ states)
        return (terms.query @ states.addcmul_(terms.key.mT, update))[:, :, 0], states

    def tree(self, layout: Layout, states: Tensor, earlier: Tentative | None) -> tuple[Tensor, Tentative]:
        terms, ancestry = self._terms([layout.packing.unpack(tensor) for tensor in self.inputs]), layout.ancestry
        before, old = (earlier if isinstance(earlier, _Nodes) else None), layout.metadata.earlier

        def after_earlier(name: str, new: Tensor) -> Tensor:
            return torch.cat([getattr(before, name), new], dim=2) if before else new

        keys, decays = after_earlier("keys", terms.key), after_earlier("decays", terms.decay)
        total = ancestry.weights @ decays
        totals = after_earlier("totals", total)
        between = (total[:, :, :, None] - totals[:, :, None] + ancestry.barred[..., None]).exp()

        # What the queries, and for the delta rule the keys too, find in the committed state and in each ancestor.
        probes = terms.query[:, :, None] if terms.rate is None else torch.stack([terms.query, terms.key], dim=2)
        found = ((probes * total.exp()[:, :, None]).flatten(2, 3) @ states).unflatten(2, probes.shape[2:4])
        if between.shape[4] == 1:
            scores = probes @ keys.mT[:, :, None] * between[:, :, None, :, :, 0]
        else:
            scores = torch.einsum("bhpnk,bhntk->bhpnt", probes, between * keys[:, :, None])

        updates = terms.value
        if terms.rate is not None:  # each u depends on those of its ancestors, which precede it
            known = found[:, :, 1] + scores[:, :, 1, :, :old] @ before.updates if before else found[:, :, 1]
            system, right = terms.rate * scores[:, :, 1, :, old:], terms.rate * (terms.value - known)
            updates = torch.linalg.solve_triangular(system, right, upper=False, unitriangular=True)
        updates = after_earlier("updates", updates)
        outputs = found[:, :, 0] + scores[:, :, 0] @ updates
        return outputs.transpose(1, 2), _Nodes(keys, updates, decays, totals, ancestry.barred)


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """From [batch, nodes, groups, size] to [batch, heads, nodes, size]. Neighbouring heads share a group."""
    tensor = tensor.transpose(1, 2).float()
    return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


@dataclass(frozen=True)
class DeltaRule(Scan):
    """Its inputs are q, k, v, g and β."""

    normalises: bool

    @property
    def shape(self) -> StateShape:
        _, key, value, *_ = self.inputs
        return StateShape((value.shape[1], key.shape[2], value.shape[2]), torch.float32, key.device)

    def chunked(self, group: Group, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        query, key, value, decay, rate = map(group.unpack, self.inputs)
        options = {"output_final_state": states is not None, "use_qk_l2norm_in_kernel": self.normalises}
        return self.stock(query, key, value, g=decay, beta=rate, initial_state=states, **options)

    def _terms(self, inputs: Sequence[Tensor]) -> _Terms:
        query, key, value, decay, rate = inputs
        both, heads = torch.cat([query, key], dim=1).float(), value.shape[2]
        if self.normalises:
            both = both * both.square().sum(dim=3, keepdim=True).add_(1e-6).rsqrt_()
        query, key = _by_head(both, heads).chunk(2, dim=2)
        decay, rate = (tensor.reshape(*value.shape[:3], -1).transpose(1, 2).float() for tensor in (decay, rate))
        return _Terms(query * query.shape[3] ** -0.5, key, value.transpose(1, 2).float(), decay, rate)


@dataclass(frozen=True)
class Mamba2(Scan):
    """Its inputs are x, the finished time step Δ, B and C. Then v = Δ·x, g = Δ·A, k = B and q = C."""

    log_decay: Tensor  # A: [heads]
    chunk_size: int

    @property
    def shape(self) -> StateShape:
        value, _, key, _ = self.inputs
        return StateShape((value.shape[1], key.shape[2], value.shape[2]), torch.float32, key.device)

    def chunked(self, group: Group, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
        value, step, key, query = map(group.unpack, self.inputs)
        chunk = min(self.chunk_size, max(_SMALLEST_CHUNK, 1 << (value.shape[1] - 1).bit_length()))
        initial = None if states is None else states.mT.contiguous()
        outputs, final = self.stock(
            value, step, self.log_decay, key, query, chunk_size=chunk, initial_states=initial, return_final_states=True
        )
        return outputs, final.mT.float()

    def _terms(self, inputs: Sequence[Tensor]) -> _Terms:
        value, step, key, query = inputs
        heads, step = value.shape[2], step.mT[..., None]
        decay = step * self.log_decay[:, None, None]
        return _Terms(_by_head(query, heads), _by_head(key, heads), value.transpose(1, 2) * step, decay, None)
