"""A trained head's blocks in fewer operations, for decoding. A drafting step is bound by their number."""

from torch import Tensor, nn
from torch.nn.functional import silu

from draftsmith.heads.parts.layers import MLP, Attend, Rotation, SelfAttention
from draftsmith.models.fast_paths.fused import norm_kernel
from draftsmith.models.fast_paths.linears import Precision, joined_kernel


class _Norm(nn.Module):
    def __init__(self, stock: nn.RMSNorm) -> None:
        super().__init__()
        assert stock.eps is not None
        self.weight, self.kernel = stock.weight, norm_kernel(stock.weight.detach(), stock.eps)

    def forward(self, states: Tensor) -> Tensor:
        return self.kernel(states)


class _Attention(nn.Module):
    """One product for queries, keys and values, and one rotation for the first two."""

    def __init__(self, stock: SelfAttention, precision: Precision) -> None:
        super().__init__()
        projections = stock.q_proj, stock.k_proj, stock.v_proj
        self.qkv, self.o_proj, self.head_size = joined_kernel(projections, precision).run, stock.o_proj, stock.head_size
        self.heads, self.kv_heads, _ = (each.out_features // self.head_size for each in projections)

    def forward(self, states: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        projected = self.qkv(states).view(len(states), -1, self.head_size)
        pairs, values = projected.split_with_sizes((self.heads + self.kv_heads, self.kv_heads), 1)
        queries, keys = rotation(pairs).split_with_sizes((self.heads, self.kv_heads), 1)
        return self.o_proj(attend(queries, keys, values).flatten(1))


class _MLP(nn.Module):
    def __init__(self, stock: MLP, precision: Precision) -> None:
        super().__init__()
        self.gate_up, self.down_proj = joined_kernel([stock.gate_proj, stock.up_proj], precision).run, stock.down_proj

    def forward(self, states: Tensor) -> Tensor:
        gate, up = self.gate_up(states).chunk(2, -1)
        return self.down_proj(silu(gate).mul_(up))


def fuse_blocks(module: nn.Module, precision: Precision) -> None:
    for name, part in module.named_children():
        if isinstance(part, nn.RMSNorm):
            setattr(module, name, _Norm(part))
        elif isinstance(part, MLP):
            setattr(module, name, _MLP(part, precision))
        elif isinstance(part, SelfAttention) and isinstance(part.q_norm, nn.Identity):
            setattr(module, name, _Attention(part, precision))
        else:
            fuse_blocks(part, precision)
