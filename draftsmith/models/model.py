"""A stock transformers causal language model, driven over packed sequences and trees."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.models.attention import IMPLEMENTATION
from draftsmith.models.cache import KVCache
from draftsmith.models.fused import FusedBackbone, fits_fused
from draftsmith.models.layout import Layout, Segment
from draftsmith.models.linears import Precision, kernels_in_use, pack_linears
from draftsmith.models.output import OutputLayer

# Prompts are read in passes of this many tokens, which bounds the masks and the activations.
PREFILL_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Features:
    """What the model computed at each of a run of tokens."""

    hidden: Tensor  # [tokens, width], after the final norm
    tapped: Tensor  # [tokens, taps * width]; tap i is the residual stream entering layer i

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, rows: slice | list[int]) -> "Features":
        return Features(self.hidden[rows], self.tapped[rows])

    def to(self, device: torch.device | str) -> "Features":
        return Features(self.hidden.to(device), self.tapped.to(device))

    def split(self, sizes: Sequence[int]) -> list["Features"]:
        return list(map(Features, self.hidden.split(list(sizes)), self.tapped.split(list(sizes))))

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        if len(parts) == 1:
            return parts[0]
        return Features(torch.cat([part.hidden for part in parts]), torch.cat([part.tapped for part in parts]))


class CausalLM(nn.Module):
    """Wraps a target or a draft model. From here on the model attends through `tree_attention` alone."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        model.set_attn_implementation(IMPLEMENTATION)
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.vocab_size, self.width = model.get_output_embeddings().weight.shape
        self.context_length: int | None = _context_length(self.config)
        self._backbone_name = next(name for name, part in model.named_modules() if part is model.get_decoder())
        self.fused: FusedBackbone | None = None

    def tune(self, precision: Precision) -> None:
        """Make a frozen model fast: fused layers if it is of a kind that they fit, and prepacked linear ones."""
        backbone = self.model.get_decoder()
        if fits_fused(backbone):
            self.fused = FusedBackbone(backbone, precision)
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
    def layers(self) -> nn.ModuleList:
        lists = (part for part in self.model.get_decoder().modules() if isinstance(part, nn.ModuleList))
        return next(layers for layers in lists if len(layers) == self.config.num_hidden_layers)

    def forward(self, segments: Sequence[Segment], cache: KVCache | None = None, taps: Sequence[int] = ()) -> Features:
        """One pass over the segments' tokens, in their order. Without a cache each segment is a whole sequence."""
        layout = Layout(segments, cache, self.device)
        hidden, streams = (self.fused or self._stock)(layout, taps)
        return Features(hidden, torch.cat(streams, dim=-1) if taps else hidden[:, :0])

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens)

    def readable(self, tokens: Sequence[int]) -> list[int]:
        """Another model of the family may emit a padding id that this one has no embedding for."""
        return [token if token < self.vocab_size else 0 for token in tokens]

    def forward_full(self, sequences: Sequence[Sequence[int]], taps: Sequence[int] = ()) -> Features:
        """The features of whole sequences, one after another."""
        return self([Segment(slot, tokens) for slot, tokens in enumerate(sequences)], None, taps)

    def prefill(self, chains: Sequence[Segment], cache: KVCache, taps: Sequence[int] = ()) -> list[Features]:
        """Commit chains of any length to the cache, and return each one's features."""
        features = Features.join([self(segments, cache, taps) for segments in _in_passes(chains)])
        return features.split([len(chain.tokens) for chain in chains])

    def shallow_copy(self) -> Any:
        """A stock model whose modules are its own and whose weights are shared with this one."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def checkpoint_gradients(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        # Layers recompute only in training mode. Their insides stay in evaluation mode, so dropout stays off.
        for layer in self.layers:
            layer.training = True

    def _stock(self, layout: Layout, taps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        with self._tapping(taps) as tapped:
            hidden = self.model.get_submodule(self._backbone_name)(
                input_ids=layout.tokens[None], position_ids=layout.positions[None], use_cache=False, layout=layout
            ).last_hidden_state[0]
        return hidden, [tapped[tap][0].to(hidden.device) for tap in taps]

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
        # Beyond this length it rotates every position differently, which would spoil the cache and the whole batch.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)


def _in_passes(chains: Sequence[Segment]) -> Iterator[list[Segment]]:
    segments: list[Segment] = []
    room = PREFILL_TOKENS
    for chain in chains:
        tokens = chain.tokens
        while tokens:
            piece, tokens = tokens[:room], tokens[room:]
            segments.append(Segment(chain.slot, piece))
            room -= len(piece)
            if not room:
                yield segments
                segments, room = [], PREFILL_TOKENS
    if segments:
        yield segments
