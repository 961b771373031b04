"""The target's two passes, over prompts and over drafts, and the tokens that it chooses in them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from draftsmith.decode.sequence import Generation, choose
from draftsmith.decode.tree import Draft
from draftsmith.decode.verify import Verdict, verify
from draftsmith.models.cache import KVCache
from draftsmith.models.layout import Segment
from draftsmith.models.loading import Target
from draftsmith.models.model import Features


class Passes:
    """In contrastive decoding the amateur reads whatever the target does, into a second cache."""

    def __init__(self, target: Target, slots: int, taps: Sequence[int]) -> None:
        self.target, self.taps = target, taps
        self.caches = [KVCache(slots) for _ in range(2 if target.contrast else 1)]

    def committed(self, slot: int) -> int:
        return self.caches[0].committed[slot]

    def read(self, batch: list[Generation], chains: list[Segment]) -> tuple[list[Features], list[int]]:
        """The features of each chain, and the token after it, which counts where the chain ends the prompt."""
        lm = self.target.lm
        parts = lm.prefill(chains, self.caches[0], self.taps)
        logits = lm.output(torch.stack([part.hidden[-1] for part in parts]))
        if contrast := self.target.contrast:
            states = [part.hidden[-1] for part in contrast.amateur.prefill(contrast.readable(chains), self.caches[1])]
            logits = contrast(logits, torch.stack(states))
        return parts, self.target.from_first_rank(choose(batch, [()] * len(batch), logits))

    def agree(self, drafts: list[Draft]) -> list[Draft]:
        """Drafts depend on clocks and seeds, and every rank of a tensor-parallel target must verify the same ones."""
        if self.target.ranks == 1:
            return drafts
        agreed = self.target.from_first_rank([replace(draft, sampled_from=None) for draft in drafts])
        return drafts if torch.distributed.get_rank() == 0 else agreed

    def verify(self, batch: list[Generation], drafts: list[Draft]) -> tuple[Features, list[Verdict]]:
        segments = as_segments(batch, drafts)
        features = self.target.lm(segments, self.caches[0], self.taps)
        logits = self.target.lm.output(features.hidden)
        if contrast := self.target.contrast:
            logits = contrast(logits, contrast.amateur(contrast.readable(segments), self.caches[1]).hidden)
        return features, self.target.from_first_rank(verify(batch, drafts, logits))

    def commit(self, slot: int, path: Sequence[int]) -> None:
        for cache in self.caches:
            cache.commit(slot, path)


def as_segments(batch: list[Generation], drafts: list[Draft]) -> list[Segment]:
    return [Segment(each.slot, draft.tokens, draft.parents) for each, draft in zip(batch, drafts, strict=True)]
