"""What the training loop and the decoder ask of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from draftsmith.errors import DraftsmithError
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.frozen import fuse_blocks
from draftsmith.heads.parts.masks import Mask
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.attention.pool import CacheShapes, KVPool, KVShapes, Plane
from draftsmith.models.fast_paths.linears import Precision, kernels_in_use, pack_linears
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.models.sizes import Sizes
from draftsmith.schema import Schema

OWN_OUTPUT = "output.projection.weight"
SIZE_OPTIONS = {
    "intermediate_size": "intermediate",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
}

# The ways in which other toolkits store a drafter's tensors. A format says which of them it holds.
Layout = Literal["language-model", "eagle", "eagle3", "block", "mtp-module", "medusa", "redrafter"]


@dataclass(frozen=True)
class GpuSize:
    """Options that a new drafter gets on GPUs, if they fit and the run trains on enough tokens to repay them."""

    options: dict[str, int]
    least_tokens: float = 0


TAPS = (
    "The target's layers whose input the head reads. By default they are 2, L/2 and L − 3 of L layers, which engines "
    "assume, or the last three if there are fewer than 7."
)
# These are shared by the methods that draft one token at a time, and so have the option `unroll`.
UNROLL = (
    "The draft depth in training. Decoding may draft deeper. A greater depth makes every step dearer, which only a "
    "long run repays."
)
IMAGE_EMBEDDINGS = (
    "At an image's positions, read the image's embeddings and not the placeholder token's. It is on by default if the "
    "data's first rows have images and the run's first engine does that."
)
UNROLL_SIZES = GpuSize({"unroll": 4}), GpuSize({"unroll": 2})


@dataclass(frozen=True)
class Prediction:
    """A teacher-forced pass. At depth d, from 0, the draft of anchor t guesses the label of row t + `first` + d."""

    states: Tensor  # [depths, anchors, width], before the output layer
    penalty: Tensor | None = None  # [depths, anchors]: a loss of the head's own, beside that on the tokens
    first: int = 1


class Drafter(nn.Module, ABC):
    """A trainable drafter. Its teacher-forced and incremental passes run over the same modules.

    The incremental pass is `prefill`, `first` and then `extend` for each further depth. These are functions of their
    tensors and of the KV cache, and read nothing on the host, so that the decoder can capture them. A node's state
    is whatever its successors need. Logits and states of width 1 hold for all the nodes of their depth.
    """

    name: ClassVar[str]  # of the method
    summary: ClassVar[str]  # what it reads and how it drafts, for the reference
    layout: ClassVar[Layout | None] = None  # None if no other toolkit can run it
    unexportable: ClassVar[tuple[str, ...]] = ()  # options that no other toolkit has for this method
    auto_rank: ClassVar[int | None] = None  # `--method auto` tries the lowest first, and never one without a rank
    needs_target_layers: ClassVar[bool] = False  # If so, it cannot learn from a served teacher.
    gpu_sizes: ClassVar[tuple[GpuSize, ...]] = ()  # the largest first
    learning_rate: ClassVar[float]
    optimizer: ClassVar[str] = "adamw"
    # How far its cache runs ahead of the target's. A head reads x[j+1] at position j, beside the target's features
    # there. A language model reads x[j], and so is one entry further on when it has read the newest token.
    cache_offset: ClassVar[int] = 0

    vocabulary: Tensor  # [draft vocabulary]: the target's id of each token that can be drafted, ascending
    max_depth: int | None = None  # the longest draft it can make
    context_length: int | None = None  # the longest sequence it can read
    taps: tuple[int, ...] = ()  # the target's layers whose input it reads
    block_size: int = 0  # the tentative entries that `first` writes
    window: int | None = None  # Every layer attends to at most this many positions.
    reach: int | None = None  # No draft depends on a position further back than this, even through several layers.
    # At an image's positions it reads the image's embeddings, which are tap 0, in place of the placeholder token's.
    # `prefill` then gets negative tokens there.
    image_embeddings: bool = False

    @classmethod
    def check_target(cls, target: Target) -> None:
        """Refuse a target for which this method cannot draft."""

    @property
    def anchor_share(self) -> float:
        """The share of the supervised tokens at which it begins a draft in training."""
        return 1.0

    def forward(self, batch: Batch) -> Prediction:
        return self.predict(batch, self.masks(batch))

    def masks(self, batch: Batch) -> Sequence[Mask]:
        """Build the attention masks for `predict` from what the host knows, once for all layers."""
        return ()

    @abstractmethod
    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        """The teacher-forced pass. A head's is compiled whole, so it must use only the batch's tensors."""

    @abstractmethod
    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        """[..., width] -> fp32 [..., draft vocabulary]. `index` counts the draft's tokens from 0."""

    def trained_logits(self, states: Tensor, index: int = 0) -> Tensor:
        """Return the logits that the recipe's loss is taken on. By default they are those that it drafts from."""
        return self.logits(states, index)

    def side_loss(self, states: Tensor, logits: Tensor, p: Tensor) -> Tensor | None:
        """[guesses]: a further loss, from the `trained_logits` and the target's p, each [guesses, draft vocabulary]."""
        return None

    @abstractmethod
    def output_parameters(self) -> list[nn.Parameter]:
        """The weights that `logits` and `side_loss` use."""

    def inputs(self, features: Features) -> Tensor:
        """[tokens, any width]: the part of the target's features that it reads."""
        return features.tapped if self.taps else features.hidden

    @property
    def kv_shapes(self) -> KVShapes:
        return {}

    def new_pool(self, slots: int = 1) -> KVPool:
        return KVPool(CacheShapes(self.kv_shapes), slots)

    def prefill(self, tokens: Tensor, inputs: Tensor, attention: Attention) -> Tensor:
        """Take in accepted `tokens` [tokens] and their `inputs`. Returns what `first` needs of each, [tokens, ...]."""
        return inputs

    @abstractmethod
    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        """From the last result of `prefill` and the newest token [batch] to the logits and the state after it.

        They are [batch, 1, draft vocabulary] and [batch, 1, ...].
        """

    @abstractmethod
    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        """Like `first`, for the drafted `tokens` [batch, width] of one depth, from 1, and their parents' states."""

    def confidence(self, states: Tensor, tokens: Tensor, depth: int) -> Tensor | None:
        """[batch, width]: its own estimate that its guess after each of `tokens` is accepted, if it makes one.

        `states` are those that came with the guess.
        """
        return None

    def tune(self, precision: Precision) -> list[str]:
        """Make it fast, and no longer trainable. Returns the kernels in use."""
        fuse_blocks(self, precision)
        pack_linears(self, precision)
        return kernels_in_use(self)


class HeadOptions(Schema):
    draft_vocab_size: PositiveInt | None = Field(
        default=None,
        description="The head drafts only this many of the most frequent tokens in the training answers, which makes "
        "its output layer cheaper. By default it is a sixth of the vocabulary, and at least 16,384. A method that "
        "engines run over the whole vocabulary defaults to that.",
    )
    prime: bool = Field(
        default=True,
        description="Start from a closed-form fit to the training data, if the method has one. A short run has no "
        "time to find that structure by gradient descent. With `init_from`, false keeps the loaded weights even if a "
        "freshly primed head is better.",
    )
    train_output: bool = Field(
        default=False,
        description="Train an output matrix in place of the target's frozen one, or for Medusa one for each head. It "
        "gains nothing in a short run, and several formats cannot hold it.",
    )

    @property
    def has_weights_per_token(self) -> bool:
        return self.train_output


_AS_THE_TARGET = "By default it follows the target, adjusted where priming or the engines need that."


class LayerOptions(HeadOptions):
    """For heads with transformer layers. What is not given is as in the target."""

    intermediate_size: PositiveInt | None = Field(default=None, description=f"The MLP's size. {_AS_THE_TARGET}")
    num_attention_heads: PositiveInt | None = Field(
        default=None,
        description=f"The query heads. {_AS_THE_TARGET} Setting either count of heads keeps both from being chosen.",
    )
    num_key_value_heads: PositiveInt | None = Field(default=None, description=f"The key heads. {_AS_THE_TARGET}")
    head_dim: int | None = Field(
        default=None, gt=0, multiple_of=2, description=f"Even, and for a new head at least 8. {_AS_THE_TARGET}"
    )
    rms_norm_eps: PositiveFloat | None = Field(default=None, description="By default it is the target's.")
    rope_parameters: dict[str, Any] | None = Field(default=None, description=f"As in a Llama config. {_AS_THE_TARGET}")
    sliding_window: PositiveInt | None = Field(
        default=None,
        description="A query sees only this many positions, its own included, which keeps long contexts cheap and "
        "hides unrelated earlier turns. For a longer `max_context` it is 512, or 2,048 on GPUs, if the run's engines "
        "can serve that.",
    )

    def require_window(self, least: int, name: str) -> None:
        """A draft sees all of its own keys, so the window must hold them and the anchor."""
        if self.sliding_window and self.sliding_window <= least:
            raise ValueError(f"sliding_window must be larger than {name}, which is {least}")

    def sizes(self, target: Target) -> Sizes:
        given = {name: getattr(self, option) for option, name in SIZE_OPTIONS.items()} | {
            "epsilon": self.rms_norm_eps,
            "rope": self.rope_parameters and {"rope_type": "default", "rope_theta": 10_000.0} | self.rope_parameters,
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value}
        sizes = replace(Sizes.of(target.lm), **changes)
        if sizes.heads % sizes.kv_heads:
            raise DraftsmithError(
                f"{sizes.heads} attention heads cannot share {sizes.kv_heads} key heads. Choose a divisor."
            )
        try:
            sizes.frequencies()
        except (KeyError, TypeError, ValueError) as error:
            raise DraftsmithError(
                f"drafter.rope_parameters are not valid for transformers: {error}. Correct them."
            ) from None
        return sizes


class Head(Drafter):
    """A drafter on the target's hidden states, which borrows its frozen embedding and output layer."""

    Options: ClassVar[type[HeadOptions]]
    drafts_whole_vocabulary: ClassVar[bool] = False  # unless `draft_vocab_size` is set

    def __init__(self, target: Target, options: Any, vocabulary: Tensor) -> None:
        super().__init__()
        self.options, self.width = options, target.lm.width
        self.register_buffer("vocabulary", vocabulary)
        self.vocab_size, self.target_layers = target.lm.vocab_size, target.identity.num_layers
        self.output = target.lm.output.restricted(vocabulary, trained=options.train_output)
        self._embed = target.lm.embed  # a bound method, so the embedding is neither stored nor cast with the head

    @classmethod
    def default_sizes(cls, options: Any, sizes: Sizes, on_gpu: bool) -> Sizes:
        """Return the sizes of a new head's layers, given the `sizes` nearest to the target's that engines accept."""
        return sizes

    @classmethod
    def options_for_engines(cls, target: Target) -> dict[str, Any]:
        """Return the options without which no engine could serve a new head for this target."""
        return {}

    @property
    def device(self) -> torch.device:
        return self.vocabulary.device

    def cast(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the head's device and dtype, which in training is fp32 whatever the target's."""
        return tensor.to(self.device, self.output.projection.weight.dtype)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.cast(self._embed(tokens))

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self.output(states)

    def output_parameters(self) -> list[nn.Parameter]:
        return list(self.output.parameters())

    def layer_shapes(self, sizes: Sizes, layers: int) -> KVShapes:
        plane = Plane(sizes.kv_heads, sizes.head_size, self.output.projection.weight.dtype, self.device)
        return dict.fromkeys(range(layers), (plane, plane))

    @property
    def widest_fit(self) -> int:
        """The inputs of the largest regression in `prime`, which decide its tokens and memory. 0 if it has none."""
        return 0

    def prime(self, sample: Sample) -> None:
        """Set the weights from some training data, before training starts."""

    def own_tensors(self) -> dict[str, Tensor]:
        """What a drafter folder stores: everything but what is borrowed from the target."""
        own = {OWN_OUTPUT} if self.options.train_output else set()
        return {key: value for key, value in self.state_dict().items() if key in own or not key.startswith("output.")}


def choose_taps(target: Target, asked: Sequence[int] | None) -> tuple[int, ...]:
    """By default a low, a middle and a high layer: the ones that serving engines assume."""
    layers = target.identity.num_layers
    if not target.lm.layers:
        raise DraftsmithError(
            f"This method reads the target's inner layers, and those of {target.identity.id} are not one stack. "
            "Choose eagle, which reads the last hidden state alone."
        )
    if asked and max(asked) > layers:
        raise DraftsmithError(f"drafter.taps names layer {max(asked)}, and the target has {layers}. Choose lower ones.")
    return tuple(sorted(set(asked or ((2, layers // 2, layers - 3) if layers >= 7 else range(1, max(2, layers))[-3:]))))


def default_vocab_size(target_size: int) -> int:
    return max(16_384, target_size // 6)


def frequent_tokens(counts: Tensor, size: int) -> Tensor:
    """A draft vocabulary: the commonest tokens, then the lowest ids, which BPE gives to its commonest merges."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values
