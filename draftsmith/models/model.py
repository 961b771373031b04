"""A stock transformers causal language model, driven over packed sequences and trees."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from draftsmith.data.images.tokens import has_images, with_placeholders
from draftsmith.models.attention.interface import IMPLEMENTATION, Attention, take_over_query_scaling
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.packing import Packing, upload
from draftsmith.models.attention.pool import CacheShapes, KVPool, Plane
from draftsmith.models.checks.outcome import Check
from draftsmith.models.fast_paths.fused import FusedBackbone, fits_fused
from draftsmith.models.fast_paths.linears import Precision, kernels_in_use, pack_linears
from draftsmith.models.loading.multimodal import backbone_name
from draftsmith.models.output import OutputLayer
from draftsmith.models.recurrent.dispatch import checkpoint_contexts, divert_mixers
from draftsmith.models.recurrent.states import StateShape
from draftsmith.models.vision import ImageInputs, Vision

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Features:
    """The hidden states that the model computed for a run of tokens."""

    hidden: Tensor  # [tokens, width], after the final norm
    tapped: Tensor  # [tokens, taps * width]; tap i is the residual stream entering layer i

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, rows: slice | list[int] | Tensor) -> "Features":
        return Features(self.hidden[rows], self.tapped[rows])

    def to(self, device: torch.device | str) -> "Features":
        queued = torch.device(device).type == "cuda"
        return Features(self.hidden.to(device, non_blocking=queued), self.tapped.to(device, non_blocking=queued))

    def split(self, sizes: Sequence[int]) -> list["Features"]:
        return list(map(Features, self.hidden.split(list(sizes)), self.tapped.split(list(sizes))))

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        if len(parts) == 1:
            return parts[0]
        return Features(torch.cat([part.hidden for part in parts]), torch.cat([part.tapped for part in parts]))


class CausalLM(nn.Module):
    """Wraps a target or a draft model. Once wrapped, the model attends only through an `Attention` object."""

    has_layers: ClassVar[bool] = True  # It is false if the layers were left on the meta device, for a server to run.

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.vocab_size, self.width = model.get_output_embeddings().weight.shape
        self.context_length: int | None = _context_length(self.config)
        self._backbone_name = backbone_name(model)
        self._take_over()
        self.fused: FusedBackbone | None = None
        self.vision: Vision | None = None  # of a target that takes images
        self._cache_shapes: dict[tuple[torch.device, torch.dtype], CacheShapes] = {}
        # `checks/support.py` sets these by trying the model.
        self.triton = False
        self.capturable: bool | None = None
        self.stock_logits: Tensor | None = None
        self.tolerance = 0.0
        self.checks: list[Check] = []

    def _take_over(self) -> None:
        """Route the model's attention and its recurrent layers through the `Attention` object of each pass."""
        self.model.set_attn_implementation(IMPLEMENTATION)
        backbone = self.backbone
        # A packed row has no padding, and checking for it would synchronise with the device.
        backbone.warn_if_padding_and_no_attention_mask = lambda *_: None
        take_over_query_scaling(backbone)
        divert_mixers(layer for layers in self._stacks() for layer in layers)

    def tune(self, precision: Precision) -> None:
        """Speed up a frozen model: fuse its layers if its family allows that, and prepack its linear layers."""
        backbone = self.backbone
        if fits_fused(backbone):
            self.fused = FusedBackbone(backbone, precision, self.triton)
        pack_linears(self, precision, skipped=backbone if self.fused else None)

    @property
    def kernels(self) -> list[str]:
        return sorted({*kernels_in_use(self), *(self.fused.kinds if self.fused else ())})

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def output(self) -> OutputLayer:
        return OutputLayer.of(self.model)

    @property
    def backbone(self) -> Any:
        """The module that maps tokens to the last hidden state."""
        return self.model.get_submodule(self._backbone_name)

    @property
    def layers(self) -> nn.ModuleList:
        """The decoder layers. The list is empty for the few families that have no single stack of layers."""
        return next(self._stacks(), nn.ModuleList())

    @property
    def final_norm(self) -> Any:
        """The norm between the last layer and the output layer, or None if the family has none."""
        norms = [part for part in self.backbone.children() if "Norm" in type(part).__name__]
        fitting = [norm for norm in norms if getattr(norm, "weight", None) is None or len(norm.weight) == self.width]
        return fitting[-1] if fitting else None

    @property
    def cache_shapes(self) -> CacheShapes:
        """The shapes of the KV cache. One pass finds them, so they need no knowledge of the family or the devices."""
        if (placement := (self.device, self.dtype)) not in self._cache_shapes:
            probe = _ShapeProbe(AttentionMetadata(Packing([1], self.device)))
            with torch.no_grad():
                self(torch.zeros(1, dtype=torch.long, device=self.device), probe)
            self._cache_shapes[placement] = CacheShapes(probe.kv, probe.shared, probe.recurrent)
        return self._cache_shapes[placement]

    def new_pool(self, slots: int = 1) -> KVPool:
        return KVPool(self.cache_shapes, slots)

    def forward(
        self,
        tokens: Tensor,  # [tokens], packed as `attention` says
        attention: Attention,
        taps: Sequence[int] = (),
        positions: Tensor | None = None,  # [tokens]; overrides the positions in `attention`
        images: ImageInputs | None = None,
    ) -> Features:
        positions = attention.positions if positions is None else positions
        if images:
            hidden, streams = self._with_images(tokens, positions, attention, taps, images)
        elif self.fused:
            hidden, streams = self.fused(self.embed(tokens), positions, attention, taps)
        else:
            hidden, streams = self._stock({"input_ids": tokens[None]}, positions, attention, taps)
        return Features(hidden, torch.cat(streams, dim=-1) if taps else hidden[:, :0])

    def forward_full(self, sequences: Sequence[Sequence[int]], taps: Sequence[int] = ()) -> Features:
        """Return the features of whole sequences, concatenated."""
        tokens = upload([token for sequence in sequences for token in with_placeholders(sequence)], self.device)
        images = self.image_inputs(sequences, [0] * len(sequences))
        packing = Packing([len(sequence) for sequence in sequences], self.device)
        metadata = AttentionMetadata(packing, ahead=images.ahead if images else None)
        trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())
        return self(tokens, Attention(metadata, triton=self.triton and not trained), taps, images=images)

    def image_inputs(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> ImageInputs | None:
        """Encode the images for a pass over each sequence from its start on. A draft model reads only placeholders."""
        if not (self.vision and any(map(has_images, sequences))):
            return None
        return self.vision.inputs(sequences, starts, self.model.get_input_embeddings().weight)

    @torch.no_grad()
    def features(self, sequences: Sequence[Sequence[int]], taps: Sequence[int]) -> list[Features]:
        """Return the features of each sequence.

        All the ranks that share a model call this together, each with its own sequences or with none.
        """
        return self.forward_full(sequences, taps).split([len(sequence) for sequence in sequences]) if sequences else []

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work`, which uses this model. If the model is sharded, its first rank runs it for all its ranks."""
        return work()

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens)

    def readable(self, tokens: Tensor) -> Tensor:
        """Replace ids beyond the vocabulary by 0. Another model of the family may have more padding ids."""
        return tokens.masked_fill(tokens >= self.vocab_size, 0)

    def shallow_copy(self) -> Any:
        """Return a copy of the stock model that has its own modules but shares this one's weights."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def checkpoint_gradients(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": checkpoint_contexts})
        # A layer is recomputed only in training mode. Its submodules stay in evaluation mode, so dropout stays off.
        for layer in self.layers:
            layer.training = True

    def _stacks(self) -> Iterator[nn.ModuleList]:
        lists = (part for part in self.backbone.modules() if isinstance(part, nn.ModuleList))
        # LongCat's `num_hidden_layers` counts each layer twice.
        depths = self.config.num_hidden_layers, getattr(self.config, "num_layers", None)
        return (layers for layers in lists if len(layers) in depths)

    def _with_images(
        self, tokens: Tensor, positions: Tensor, attention: Attention, taps: Sequence[int], images: ImageInputs
    ) -> tuple[Tensor, list[Tensor]]:
        embedded = self.embed(tokens).index_copy(0, images.rows, images.embeddings)
        if self.fused:
            return self.fused(embedded, positions, attention, taps)
        inputs: dict[str, Any] = {"inputs_embeds": embedded[None]}
        if len(images.deepstack):
            in_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, images.rows, True)
            inputs |= {"visual_pos_masks": in_image[None], "deepstack_visual_embeds": list(images.deepstack)}
        positions = positions if images.offsets is None else positions + images.offsets
        hidden, streams = self._stock(inputs, positions, attention, taps)
        # A tap is what enters a layer, so it includes what was added after the layer before.
        return hidden, [
            stream.index_add(0, images.rows, images.deepstack[tap - 1]) if 0 < tap <= len(images.deepstack) else stream
            for tap, stream in zip(taps, streams, strict=True)
        ]

    def _stock(
        self,
        inputs: dict[str, Any],
        positions: Tensor,  # [tokens], or [3, tokens] for M-RoPE
        attention: Attention,
        taps: Sequence[int],
    ) -> tuple[Tensor, list[Tensor]]:
        with self._tapping(taps) as tapped:
            hidden = self.backbone(
                **inputs, position_ids=positions[..., None, :], use_cache=False, attention=attention
            ).last_hidden_state[0]
        # Gemma 3n stacks several residual streams, and its layers read the first.
        return hidden.to(positions.device), [tapped[tap].flatten(0, -3)[0].to(positions.device) for tap in taps]

    @contextmanager
    def _tapping(self, taps: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        tapped: dict[int, Tensor] = {}

        def watch(tap: int) -> Any:
            if tap == 0:
                return layers[0].register_forward_pre_hook(lambda _, inputs: tapped.update({0: inputs[0]}))
            return layers[tap - 1].register_forward_hook(
                lambda _, __, output: tapped.update({tap: output[0] if isinstance(output, tuple) else output})
            )

        layers = self.layers if taps else nn.ModuleList()
        with ExitStack() as hooks:
            for tap in taps:
                hooks.enter_context(watch(tap))
            yield tapped


def _context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this length LongRoPE rotates every position differently, which would invalidate the cache of the whole
        # batch.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    # A user who adds RoPE scaling to a config usually leaves `max_position_embeddings` as it was. Dynamic scaling does
    # not extend the context here, since it too would change the rotation of every position.
    stated, rope = getattr(config, "max_position_embeddings", None), rope.get("full_attention", rope) or {}
    if stated and rope.get("rope_type") == "yarn":
        return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))
    # Gemma 3 nests its RoPE parameters by layer type, and its stated length is already scaled.
    if stated and rope.get("rope_type") == "linear" and rope is config.rope_parameters:
        return max(stated, int(stated * rope["factor"]))
    return stated


class _ShapeProbe(Attention):
    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self.kv: dict[Hashable, tuple[Plane, Plane]] = {}
        self.shared: dict[Hashable, Hashable] = {}
        self.recurrent: dict[Hashable, StateShape] = {}
        self._seen: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if owners := [other for other, (keys, values) in self._seen.items() if keys is key and values is value]:
            self.shared[layer] = owners[0]
        else:
            self.kv[layer], self._seen[layer] = (Plane.of(key), Plane.of(value)), (key, value)
        return super().__call__(layer, query, key, value, *options)

    def states(self, layer: Hashable, shape: StateShape) -> None:
        self.recurrent[layer] = shape
