"""Preparing a trained head for decoding: its blocks are replaced by the fused ones that a frozen target uses."""

from torch import nn

from draftsmith.heads.parts.layers import MLP, SelfAttention
from draftsmith.models.fast_paths.fused import FusedAttention, FusedMLP, FusedNorm
from draftsmith.models.fast_paths.linears import Precision


def fuse_blocks(module: nn.Module, precision: Precision) -> None:
    for name, part in module.named_children():
        if isinstance(part, nn.RMSNorm):
            setattr(module, name, FusedNorm(part))
        elif isinstance(part, MLP):
            setattr(module, name, FusedMLP(part, precision))
        elif isinstance(part, SelfAttention) and isinstance(part.q_norm, nn.Identity):
            setattr(module, name, FusedAttention(part, part.head_size, precision))
        else:
            fuse_blocks(part, precision)
