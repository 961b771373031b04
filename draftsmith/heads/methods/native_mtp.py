"""The target's own MTP module, as Qwen3.5, DeepSeek-V3 and GLM ship it, around one of the family's stock layers.

It starts from the checkpoint's weights. A mixture's routed experts stay as they are there: they are nearly all of its
weights, and each sees few of a fine-tune's tokens. They also keep the target's dtype while the rest trains in
float32, since torch has a grouped product only for bfloat16.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import HeadOptions
from draftsmith.heads.parts.layers import Attend, Rope, Rotation
from draftsmith.heads.parts.unrolled import UnrolledHead
from draftsmith.models.attention.metadata import AttentionOptions
from draftsmith.models.attention.pool import KVShapes, Plane
from draftsmith.models.loading.checkpoint import lineage
from draftsmith.models.loading.native_mtp import EXPERTS, FAMILIES, MtpCheckpoint
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes

METHOD = "native-mtp"


class NativeMtpOptions(HeadOptions):
    unroll: PositiveInt = 3  # steps of each draft in training
    sliding_window: ClassVar[None] = None

    def sizes(self, target: Target) -> Sizes:
        return Sizes.of(target.lm)


def checkpoint_of(target: Target) -> MtpCheckpoint | None:
    return MtpCheckpoint.find(lineage(target.identity.pinned)[0].folder, target.lm.config)


def has_mtp(target: Target) -> bool:
    """A plan fetches no weights, and so goes by the family."""
    return target.lm.config.model_type in FAMILIES and (target.lm.device.type == "meta" or bool(checkpoint_of(target)))


def require_mtp(target: Target) -> None:
    if not has_mtp(target):
        raise DraftsmithError(
            f"{target.identity.id} has no MTP module of its own that can be read. That takes exactly one, plain "
            f"or in FP8 blocks, and one of the families {', '.join(FAMILIES)}. Choose another method, such as eagle3."
        )


class _StockRope(Rope):
    def __init__(self, target: Target) -> None:
        self.rotary = target.lm.backbone.rotary_emb

    def at(self, positions: Tensor) -> Rotation:
        axes = (3, 1) if hasattr(self.rotary, "mrope_section") else (1,)  # text has one position on all three
        return Rotation(*self.rotary(positions.float(), positions.expand(*axes, -1)))


class _StockAttention:
    """Stands in for the `Attention` that a stock layer hands its queries, keys and values to."""

    def __init__(self, attend: Attend) -> None:
        self.attend = attend

    def name(self, module: nn.Module) -> None:
        return None

    def __call__(self, _: None, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.scale:  # `attend` divides by the root of the head size
            query = query * (options.scale * query.shape[-1] ** 0.5)
        return self.attend(*(each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value)))[None]


def _in_their_dtype(experts: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].to(experts.down_proj.dtype), *inputs[1:]


class NativeMtp(UnrolledHead):
    Options = NativeMtpOptions
    learning_rate, optimizer = 1e-4, "adamw"
    drafts_whole_vocabulary = True  # as engines run it

    def __init__(self, target: Target, options: NativeMtpOptions, vocabulary: Tensor) -> None:
        require_mtp(target)
        super().__init__(target, options, vocabulary)
        config, layers, self.rope = target.lm.config, target.lm.layers, _StockRope(target)
        like = max(index for index, layer in enumerate(layers) if hasattr(layer, "self_attn"))
        norm: Any = type(target.lm.backbone.norm)
        with torch.device("meta"):
            self.enorm, self.hnorm, self.norm = (norm(self.width, eps=config.rms_norm_eps) for _ in range(3))
            self.eh_proj = nn.Linear(2 * self.width, self.width, bias=False)
            self.layer: Any = type(layers[like])(config, like).eval()
        if target.lm.device.type != "meta" and (checkpoint := checkpoint_of(target)):
            self._load(checkpoint, target.lm.dtype)
        for name, weight in self.named_parameters():
            weight.requires_grad_(weight.requires_grad and not name.startswith(EXPERTS))
        if self._experts is not None:
            self._experts.to(target.lm.dtype).register_forward_pre_hook(_in_their_dtype)

    @property
    def _experts(self) -> nn.Module | None:
        return getattr(self.layer.mlp, "experts", None)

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
        rotation = at.cos.to(stream.dtype), at.sin.to(stream.dtype)
        state = self.norm(self.layer(stream[None], position_embeddings=rotation, attention=_StockAttention(attend))[0])
        return state, state

    @property
    def kv_shapes(self) -> KVShapes:
        dtype = self.output.projection.weight.dtype
        keys, values = (Plane(heads, size, dtype, self.device) for heads, size in self._planes)
        return {0: (keys, values)}

    @cached_property
    def _planes(self) -> list[tuple[int, int]]:
        """The heads and sizes of keys and values. Latent attention has a key for every head."""
        attention, config = self.layer.self_attn, self.layer.self_attn.config
        if hasattr(attention, "kv_b_proj"):
            return [(config.num_attention_heads, size) for size in (attention.qk_head_dim, attention.v_head_dim)]
        return [(config.num_key_value_heads, attention.head_dim)] * 2
