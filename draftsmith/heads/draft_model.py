"""A small causal language model as the drafter. It reads tokens alone, so any engine can run it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftsmith.heads.base import Accepted, Batch, Drafter, Node, Prediction, as_segments
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Segment
from draftsmith.models.linears import Precision
from draftsmith.models.loading import Target
from draftsmith.models.model import CausalLM

METHOD = "draft-model"


class DraftModel(Drafter):
    learning_rate = 3e-4

    def __init__(self, target: Target, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm
        self.context_length = lm.context_length
        # Ids beyond the tokenizer's are padding, and models of one family have different amounts of it.
        size = min(max(target.tokenizer.get_vocab().values()) + 1, lm.vocab_size, target.lm.vocab_size)
        self.register_buffer("vocabulary", torch.arange(size, device=lm.device), persistent=False)

    def forward(self, batch: Batch) -> Prediction:
        hidden = self.lm.forward_full([self.lm.readable(tokens) for tokens in batch.sequences]).hidden
        return Prediction(hidden[None], batch.supervised[None])

    def logits(self, states: Tensor, index: int = 0) -> Tensor:
        return self.lm.output(states)[..., : len(self.vocabulary)]

    def output_parameters(self) -> list[nn.Parameter]:
        return list(self.lm.output.parameters())

    def session(self, slots: int) -> "DraftModelSession":
        return DraftModelSession(self, slots)

    def tune(self, precision: Precision) -> list[str]:
        self.lm.tune(precision)
        return self.lm.kernels


class DraftModelSession:
    def __init__(self, drafter: DraftModel, slots: int) -> None:
        self.drafter = drafter
        self.cache = KVCache(slots)
        self.hidden: dict[int, Tensor] = {}  # by slot: [width], at the last accepted token

    def observe(self, updates: Sequence[Accepted]) -> None:
        # The whole draft is rolled back. Its accepted part rides along with the target's token, which needs a pass
        # in any case.
        chains = []
        for update in updates:
            self.cache.truncate(update.slot, self.cache.committed[update.slot] if update.start else 0)
            unread = update.tokens[self.cache.committed[update.slot] - update.start :]
            chains.append(Segment(update.slot, self.drafter.lm.readable(unread)))
        for chain, features in zip(chains, self.drafter.lm.prefill(chains, self.cache), strict=True):
            self.hidden[chain.slot] = features.hidden[-1]

    def first(self, slots: Sequence[int]) -> Tensor:
        return self.drafter.logits(torch.stack([self.hidden[slot] for slot in slots]))

    def extend(self, nodes: Sequence[Node]) -> Tensor:
        return self.drafter.logits(self.drafter.lm(as_segments(nodes), self.cache).hidden)
