"""Acceptance without the target: drafts are checked against an answer that it has already written.

With chosen candidates the target's tokens do not depend on the drafts, and a drafter reads only the features of
accepted tokens. So the real round loop, fed those from a recording, gives the real counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.state import RoundBatch
from draftsmith.decode.verifier import Verifier
from draftsmith.distill.teacher import Teacher
from draftsmith.evaluate.prediction.stopping import Drafts, top_probability
from draftsmith.heads.base import Drafter
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.models.vision import ImageInputs
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.train.batches.order import packed

_CHAIN_LENGTH = 4
TOKENS_AT_ONCE = 32_768  # whose features are on the device: 2 GB for a 70B target


@dataclass(frozen=True)
class Recording:
    request: Request
    tokens: list[int]  # the prompt and the answer
    taps: tuple[int, ...]
    features: Features  # at every token but the last

    @classmethod
    def of(cls, generation: Generation, taps: Sequence[int]) -> "Recording":
        """Record an answer whose request asked to keep its features. An unfinished answer ends where it is."""
        request = replace(generation.request, keep_features=False)
        if not generation.finish_reason:
            sampling = request.sampling.model_copy(update={"max_new_tokens": len(generation.new_tokens)})
            request = replace(request, sampling=sampling)
        return cls(request, generation.tokens, tuple(taps), Features.join(generation.features))

    def features_for(self, taps: Sequence[int]) -> Features:
        hidden = self.features.hidden
        streams = self.features.tapped.reshape(len(hidden), len(self.taps), hidden.shape[1])
        return Features(hidden, streams[:, [self.taps.index(tap) for tap in taps]].flatten(1))


def record(teacher: Teacher, requests: Sequence[Request], taps: Sequence[int], batch_size: int) -> list[Recording]:
    writer = teacher.writer(min(batch_size, len(requests)), taps)
    answers = writer.run([replace(request, keep_features=True) for request in requests])
    return [Recording.of(answer, taps) for answer in answers]


def can_replay(speculation: Speculation, sampling: Sampling, has_drafter: bool) -> bool:
    """Replay is impossible if the draft's size depends on the target's time, or the answer on a sampled chain."""
    return not (speculation.adapts or (speculation.draws_chains(has_drafter) and not sampling.greedy))


class GreedyChain(Speculation):
    """A chain of the drafter's likeliest tokens at any temperature, which is what serving engines draft."""

    def draws_chains(self, has_drafter: bool) -> bool:
        return False


def greedy_chain(length: int, lookup: bool = False) -> GreedyChain:
    return GreedyChain(num_speculative_tokens=length, lookup=lookup)


def chain_length(drafter: Drafter) -> int:
    """Return the length of the chain with which a drafter is measured for serving engines."""
    if drafter.block_size and drafter.max_depth:
        return drafter.max_depth
    return min(_CHAIN_LENGTH, drafter.max_depth or _CHAIN_LENGTH)


class _RecordedVerifier(Verifier):
    """Gives each node what was recorded at its position: right on the accepted path, and never used off it."""

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self.taps, self.device, self.pools = taps, target.lm.device, []

    def load(self, recordings: Sequence[Recording], slots: int) -> None:
        self.features = Features.join([recording.features_for(self.taps) for recording in recordings]).to(self.device)
        self.following = torch.tensor(
            [token for recording in recordings for token in recording.tokens[1:]], device=self.device
        )
        # Where each slot's recording starts. That of the idle slot lies beyond them all.
        self.starts = torch.full([slots + 1], len(self.following), device=self.device)

    def images(self, slots: Tensor, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> None:
        """The recording has their features already."""

    def __call__(
        self,
        slots: Tensor,
        tokens: Tensor,
        metadata: AttentionMetadata,
        choose: Callable[[Tensor], Tensor],
        scored: Tensor | slice = slice(None),
        images: ImageInputs | None = None,
    ) -> tuple[Features, Tensor]:
        rows = (self.starts[slots[metadata.packing.places[0]]] + metadata.positions).clamp_max(len(self.following) - 1)
        return self.features[rows], self.following[rows[scored]]


class _DraftLog:
    """How sure the drafter was of each token of a chain, and whether it was right, by the round's position."""

    def __init__(self, recorded: _RecordedVerifier, drafter: Drafter, length: int) -> None:
        self.recorded, self.drafter, self.length = recorded, drafter, length

    def clear(self) -> None:
        following = self.recorded.following
        self.entries = torch.zeros(len(following) + 1, self.length, 2, device=following.device)

    def __call__(self, batch: RoundBatch, depth: int, logits: Tensor) -> None:
        following = self.recorded.following
        places = (self.recorded.starts[batch.slots] + batch.context.lengths).clamp_max(len(following))
        probability, columns = top_probability(logits[:, 0])
        right = self.drafter.vocabulary[columns] == following[(places + depth).clamp_max(len(following) - 1)]
        self.entries[:, depth].index_copy_(0, places, torch.stack([probability, right.float()], dim=1))

    def drafts(self, start: int, recording: Recording) -> Drafts:
        entries = self.entries[start + len(recording.request.prompt) : start + len(recording.features)].cpu()
        # An answer's last token is the target's own, so a draft has room only for those before it.
        has_room = torch.arange(self.length) < torch.arange(len(entries)).flip(0)[:, None]
        probability, right = (entries * has_room[:, :, None])[entries[:, 0, 0] > 0].numpy().transpose(2, 0, 1)
        return Drafts(probability, right > 0)


class Replayer(Engine):
    """An engine that replays. For a `GreedyChain` drafted token by token, it keeps the last answers' `drafts`."""

    def __init__(self, target: Target, drafter: Drafter | None, speculation: Speculation, slots: int) -> None:
        self.recorded = _RecordedVerifier(target, drafter.taps if drafter else ())
        super().__init__(target, drafter, speculation, slots, verifier=lambda *_: self.recorded)
        self._starts: dict[Generation, int] = {}
        self.drafts: dict[Generation, Drafts] = {}
        self._log, drafting, length = None, self.round.drafting, speculation.num_speculative_tokens
        if drafting and not drafting.drafter.block_size and length and speculation == greedy_chain(length):
            self._log = _DraftLog(self.recorded, drafting.drafter, length)
            drafting.logits_hooks.append(self._log)

    def replay(self, recordings: Sequence[Recording]) -> list[Generation]:
        self.drafts = {}
        groups = packed(recordings, lambda recording: len(recording.tokens), TOKENS_AT_ONCE)
        return [answer for group in groups for answer in self._replay(group)]

    def _replay(self, recordings: Sequence[Recording]) -> list[Generation]:
        self.recorded.load(recordings, self.slots)
        if self._log:
            self._log.clear()
        self.runner.forget_graphs()
        starts = accumulate((len(recorded.features) for recorded in recordings), initial=0)
        self._starts = {self.add(recorded.request): start for recorded, start in zip(recordings, starts, strict=False)}
        while len(self):
            self.step()
        if self._log:
            for (answer, start), recording in zip(self._starts.items(), recordings, strict=True):
                self.drafts[answer] = self._log.drafts(start, recording)
        return list(self._starts)

    def _prefill(self, started: float) -> list[Generation]:
        for generation in self.scheduler.prefilling:
            self.recorded.starts[generation.slot] = self._starts[generation]
        return super()._prefill(started)
