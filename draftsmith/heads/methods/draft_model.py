"""A small causal language model as the drafter. It reads tokens alone, so any engine can run it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftsmith.data.images.tokens import with_placeholders
from draftsmith.heads import DRAFT_MODEL
from draftsmith.heads.base import Drafter, Prediction
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.masks import Mask
from draftsmith.models.attention.interface import Attention, KVCache
from draftsmith.models.attention.pool import KVPool
from draftsmith.models.checks.support import speed_up
from draftsmith.models.fast_paths.linears import Precision
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM, Features


class DraftModel(Drafter):
    name = DRAFT_MODEL
    summary = "It is a small language model, which reads only the tokens and takes one step for each depth."
    layout = "language-model"
    auto_rank = 7
    learning_rate = 3e-4
    cache_offset = 1

    def __init__(self, target: Target, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm
        self.context_length = lm.context_length
        # Ids beyond the tokenizer's are padding, and models of one family have different amounts of it.
        size = min(max(target.tokenizer.get_vocab().values()) + 1, lm.vocab_size, target.lm.vocab_size)
        self.register_buffer("vocabulary", torch.arange(size, device=lm.device), persistent=False)

    def predict(self, batch: Batch, masks: Sequence[Mask]) -> Prediction:
        known = self.lm.vocab_size
        readable = [[token * (token < known) for token in with_placeholders(sequence)] for sequence in batch.sequences]
        hidden = self.lm.forward_full(readable).hidden
        return Prediction(batch.at_anchors(hidden)[None], first=0)

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self.lm.output(states)[..., : len(self.vocabulary)]

    def output_parameters(self) -> list[nn.Parameter]:
        return list(self.lm.output.parameters())

    def inputs(self, features: Features) -> Tensor:
        return features.hidden[:, :0]

    def new_pool(self, slots: int = 1) -> KVPool:
        return self.lm.new_pool(slots)

    def prefill(self, tokens: Tensor, inputs: Tensor, attention: Attention) -> Tensor:
        """The last draft is rolled back whole. Its accepted part rides along with the target's own token."""
        return self._hidden(self.lm.readable(tokens), attention)

    def first(self, states: Tensor, roots: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        return self.logits(states)[:, None], states[:, None, :0]

    def extend(self, states: Tensor, tokens: Tensor, depth: int, attention: Attention) -> tuple[Tensor, Tensor]:
        hidden = self._hidden(self.lm.readable(tokens.flatten()), attention)
        return self.logits(hidden).unflatten(0, tokens.shape), states

    def _hidden(self, tokens: Tensor, attention: Attention) -> Tensor:
        """A batch may hold sequences that have outgrown its context. What it computes for those is never used."""
        return self.lm(tokens, attention, (), attention.positions.clamp_max((self.context_length or 2**31) - 1)).hidden

    def tune(self, precision: Precision) -> list[str]:
        speed_up(self.lm, precision)
        return self.lm.kernels
