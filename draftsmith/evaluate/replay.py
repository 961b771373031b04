"""Acceptance without the target: drafts are checked against an answer that it has already written.

With chosen candidates the target's tokens do not depend on the drafts, and a drafter reads only the features of
accepted tokens. So the real round loop, fed those from a recording, gives the real counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.passes import Passes, as_segments
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.settings import Sampling, Speculation
from draftsmith.decode.tree import Draft
from draftsmith.decode.verify import Verdict, follow
from draftsmith.heads.base import Drafter
from draftsmith.models.layout import Layout, Segment
from draftsmith.models.loading import Target
from draftsmith.models.model import Features


@dataclass(frozen=True)
class Recording:
    request: Request
    tokens: list[int]  # the prompt and the answer
    taps: tuple[int, ...]
    features: Features  # at every token but the last

    @classmethod
    def of(cls, generation: Generation, taps: Sequence[int]) -> "Recording":
        """From a request that asked to keep its features."""
        request = replace(generation.request, keep_features=False)
        return cls(request, generation.tokens, tuple(taps), Features.join(generation.features).to("cpu"))

    def features_for(self, taps: Sequence[int]) -> Features:
        hidden = self.features.hidden
        streams = self.features.tapped.view(len(hidden), len(self.taps), hidden.shape[1])
        return Features(hidden, streams[:, [self.taps.index(tap) for tap in taps]].flatten(1))


def record(target: Target, requests: Sequence[Request], taps: Sequence[int], batch_size: int) -> list[Recording]:
    engine = Engine(target, slots=min(batch_size, len(requests)), taps=taps)
    return [Recording.of(each, taps) for each in engine.run([replace(each, keep_features=True) for each in requests])]


def can_replay(speculation: Speculation, sampling: Sampling, has_drafter: bool) -> bool:
    """Not where the size depends on the target's time, or the answer on a sampled chain."""
    return not (speculation.adapts or speculation.samples_chain(sampling, has_drafter))


def greedy_chain(length: int, lookup: bool = False) -> Speculation:
    """A chain of the drafter's likeliest tokens at any temperature, which is what serving engines draft."""
    return Speculation(preset="code", tree_size=length, lookup=lookup)


class _RecordedPasses(Passes):
    """Keeps the cache's books, and computes nothing."""

    def __init__(self, target: Target, slots: int, taps: Sequence[int]) -> None:
        super().__init__(replace(target, contrast=None, ranks=1), slots, taps)
        self.recorded: dict[Generation, tuple[list[int], Features]] = {}

    def read(self, batch: list[Generation], chains: list[Segment]) -> tuple[list[Features], list[int]]:
        parts = [self.recorded[each][1][self.committed(each.slot) : len(each.tokens)] for each in batch]
        Layout(chains, self.caches[0], torch.device("cpu"))
        return parts, [self.recorded[each][0][len(each.tokens)] for each in batch]

    def verify(self, batch: list[Generation], drafts: list[Draft]) -> tuple[Features, list[Verdict]]:
        """Each node gets what was recorded at its position: right on the accepted path, and never read off it."""
        Layout(as_segments(batch, drafts), self.caches[0], torch.device("cpu"))
        parts, verdicts = [], []
        for generation, draft in zip(batch, drafts, strict=True):
            recorded, features = self.recorded[generation]
            positions = torch.tensor(draft.depths()).add(len(generation.tokens) - 1).clamp_max(len(features) - 1)
            parts.append(features[positions.tolist()])
            verdicts.append(follow(draft, [recorded[position + 1] for position in positions.tolist()]))
        return Features.join(parts), verdicts


class Replayer(Engine):
    passes: _RecordedPasses

    def __init__(self, target: Target, drafter: Drafter | None, speculation: Speculation, slots: int) -> None:
        super().__init__(target, drafter, speculation, slots, passes=_RecordedPasses)

    def replay(self, recordings: Sequence[Recording]) -> list[Generation]:
        generations = []
        for recording in recordings:
            generations.append(self.add(recording.request))
            features = recording.features_for(self.taps).to(self.target.lm.device)
            self.passes.recorded[generations[-1]] = recording.tokens, features
        while len(self):
            for generation in self.step():
                del self.passes.recorded[generation]
        return generations
