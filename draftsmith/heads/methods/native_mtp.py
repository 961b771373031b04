"""The target's own MTP module, as Qwen3.5, DeepSeek-V3 and GLM ship it, around one of the family's stock layers.

It starts from the checkpoint's weights. A mixture's routed experts stay as they are there: they are nearly all of its
weights, and each sees few of a fine-tune's tokens. They also keep the target's dtype while the rest trains in
float32, since torch has a grouped product only for bfloat16.
"""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import IMAGE_EMBEDDINGS, UNROLL, HeadOptions
from draftsmith.heads.parts.layers import Attend, Rope, Rotation
from draftsmith.heads.parts.unrolled import UnrolledHead
from draftsmith.models import stock_layer
from draftsmith.models.anatomy import family_of
from draftsmith.models.attention.pool import KVShapes, Plane
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.native_mtp import EXPERTS, FAMILIES, MtpCheckpoint
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes


class NativeMtpOptions(HeadOptions):
    unroll: PositiveInt = Field(default=3, description=UNROLL)
    image_embeddings: bool = Field(default=False, description=IMAGE_EMBEDDINGS)
    sliding_window: ClassVar[None] = None

    def sizes(self, target: Target) -> Sizes:
        return Sizes.of(target.lm)


def checkpoint_of(target: Target) -> MtpCheckpoint | None:
    return MtpCheckpoint.find(lineage(target.identity.pinned)[0].folder, target.lm.config)


def has_mtp(target: Target) -> bool:
    """Whether the target ships a module that can be read. A plan fetches no weights, and so goes by the family."""
    return family_of(target.lm) in FAMILIES and (target.lm.device.type == "meta" or bool(checkpoint_of(target)))


class _StockRope(Rope):
    def __init__(self, target: Target) -> None:
        self.rotary = stock_layer.rotary_of(target.lm)

    def at(self, positions: Tensor) -> Rotation:
        return Rotation(*self.rotary(positions))


class NativeMtp(UnrolledHead):
    name = "native-mtp"
    summary = (
        "It is the multi-token-prediction module that the target ships, starting from the checkpoint's weights. It "
        "reads the final hidden states of all tokens, and takes one step for each depth."
    )
    Options = NativeMtpOptions
    layout = "mtp-module"
    needs_target_layers = True
    unexportable = "draft_vocab_size", "train_output"
    auto_rank = 1
    gpu_sizes = ()
    learning_rate, optimizer = 1e-4, "adamw"
    drafts_whole_vocabulary = True  # as engines run it

    def __init__(self, target: Target, options: NativeMtpOptions, vocabulary: Tensor) -> None:
        self.check_target(target)
        super().__init__(target, options, vocabulary)
        self.rope = _StockRope(target)
        with torch.device("meta"):
            self.enorm, self.hnorm, self.norm = (stock_layer.new_norm(target.lm) for _ in range(3))
            self.eh_proj = nn.Linear(2 * self.width, self.width, bias=False)
            self.layer = stock_layer.new_layer(target.lm)
        if target.lm.device.type != "meta" and (checkpoint := checkpoint_of(target)):
            self._load(checkpoint, target.lm.dtype)
        for name, weight in self.named_parameters():
            weight.requires_grad_(weight.requires_grad and not name.startswith(EXPERTS))
        if self._experts is not None:
            stock_layer.keep_experts_dtype(self._experts.to(target.lm.dtype))

    @classmethod
    def check_target(cls, target: Target) -> None:
        if not has_mtp(target):
            raise DraftsmithError(
                f"{target.identity.id} has no MTP module of its own that can be read. That takes exactly one, plain "
                f"or in FP8 blocks, and one of the families {', '.join(FAMILIES)}. Choose another method, such as "
                "eagle3."
            )

    @property
    def _experts(self) -> nn.Module | None:
        return stock_layer.routed_experts(self.layer)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` goes through here. The experts move with the rest, and are not cast."""
        kept = {id(weight) for weight in self._experts.parameters()} if self._experts is not None else set()

        def sparing(tensor: Tensor) -> Tensor:
            return tensor.to(change(tensor.new_empty(0)).device) if id(tensor) in kept else change(tensor)

        return super()._apply(sparing, recurse)

    def _load(self, checkpoint: MtpCheckpoint, dtype: torch.dtype) -> None:
        found = {name: tensor.clone() for name, tensor in checkpoint.tensors(expert_dtype=dtype)}
        expected = {name: tensor.shape for name, tensor in self.state_dict().items() if tensor.is_meta}
        if wrong := sorted(name for name in expected if name not in found or found[name].shape != expected[name]):
            raise DraftsmithError(
                f"The MTP module in {checkpoint.folder} lacks {wrong[0]}, or has it in another shape than the target's "
                "layers. Check that the checkpoint is complete."
            )
        self.load_state_dict({name: found[name] for name in expected}, strict=False, assign=True)

    def own_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().own_tensors().items() if not name.startswith(EXPERTS)}

    def step(self, index: int, embedded: Tensor, state: Tensor, at: Rotation, attend: Attend) -> tuple[Tensor, Tensor]:
        stream = self.cast(self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(state)], dim=-1)))
        state = self.norm(stock_layer.run_layer(self.layer, stream, at.cos, at.sin, attend))
        return state, state

    @property
    def kv_shapes(self) -> KVShapes:
        dtype = self.output.projection.weight.dtype
        keys, values = (Plane(heads, size, dtype, self.device) for heads, size in self._planes)
        return {0: (keys, values)}

    @cached_property
    def _planes(self) -> list[tuple[int, int]]:
        return stock_layer.kv_sizes(self.layer)
