"""The round loop. Generation, writing training data and evaluation all drive this one batch of sequences."""

import time
from collections import deque
from collections.abc import Sequence

import torch

from draftsmith.decode.drafting import Proposer
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.settings import PLAIN, Speculation
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import TARGET, Draft
from draftsmith.decode.verify import verify
from draftsmith.heads.base import Accepted, Drafter
from draftsmith.target.cache import KVCache
from draftsmith.target.layout import Segment
from draftsmith.target.loading import Target
from draftsmith.target.model import Features


class Engine:
    """Holds up to `slots` sequences of any lengths, and advances them one round per `step`.

    Plain decoding is the round with an empty draft. A finished sequence's slot goes to the next one waiting.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        speculation: Speculation = PLAIN,
        slots: int = 1,
        taps: Sequence[int] = (),
    ) -> None:
        self.target = target
        self.taps = drafter.taps if drafter else taps
        self.proposer = Proposer(drafter, speculation, slots, target.lm.vocab_size)
        self.cache = KVCache(slots)
        self.slots: list[Generation | None] = [None] * slots
        self.waiting: deque[Generation] = deque()

    def __len__(self) -> int:
        return len(self.generations())

    def generations(self) -> list[Generation]:
        """Those that are running or waiting."""
        return [*filter(None, self.slots), *self.waiting]

    def add(self, request: Request) -> Generation:
        generation = Generation(request, self.target)
        self.waiting.append(generation)
        return generation

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        generations = [self.add(request) for request in requests]
        while len(self):
            self.step()
        return generations

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Read the prompts of new sequences if there are any, or else run one round. Returns those that finished."""
        started = time.perf_counter()
        if batch := self._admit():
            self._prefill(batch)
            share = Stats(prefill_seconds=self._since(started) / len(batch))
        else:
            batch = [generation for generation in self.slots if generation]
            self._round(batch)
            share = Stats(decode_seconds=self._since(started) / len(batch))
        for generation in batch:
            generation.stats += share
            if generation.finish_reason:
                self.slots[generation.slot] = None
        return [generation for generation in batch if generation.finish_reason]

    def _round(self, batch: list[Generation]) -> None:
        drafts = self.proposer.propose(batch)

        segments = [Segment(each.slot, draft.tokens, draft.parents) for each, draft in zip(batch, drafts, strict=True)]
        features = self.target.lm(segments, self.cache, self.taps)
        verdicts = self._verify(batch, drafts, features)

        updates = []
        parts = features.split([len(draft) for draft in drafts])
        for generation, draft, (path, token), part in zip(batch, drafts, verdicts, parts, strict=True):
            start = len(generation.tokens) - 1
            emitted = generation.extend(
                [*(draft.tokens[node] for node in path), token], [*(draft.sources[node] for node in path), TARGET]
            )
            kept = [0, *path][:emitted]
            self.cache.commit(generation.slot, kept)
            updates.append(Accepted(generation.slot, start, generation.tokens[start:], part[kept]))
            generation.stats += Stats(1, len(draft) - 1, emitted - 1, (1,) * draft.depth(), (1,) * (emitted - 1))
        self._publish(batch, updates)

    def _prefill(self, batch: list[Generation]) -> None:
        parts = self.target.lm.prefill([Segment(each.slot, each.tokens) for each in batch], self.cache, self.taps)
        roots = [Draft(each.tokens[-1:], [-1], [TARGET]) for each in batch]
        verdicts = self._verify(batch, roots, Features.join([part[-1:] for part in parts]))
        for generation, (_, token) in zip(batch, verdicts, strict=True):
            generation.extend([token], [TARGET])
        self._publish(
            batch, [Accepted(each.slot, 0, each.tokens, part) for each, part in zip(batch, parts, strict=True)]
        )

    def _verify(self, batch: list[Generation], drafts: list[Draft], features: Features) -> list[tuple[list[int], int]]:
        logits = self.target.lm.output(features.hidden)
        likeliest = logits.argmax(dim=-1).tolist()
        verdicts, start = [], 0
        for generation, draft in zip(batch, drafts, strict=True):
            rows = slice(start, start := start + len(draft))
            verdicts.append(verify(generation, draft, logits[rows], likeliest[rows]))
        return verdicts

    def _publish(self, batch: list[Generation], updates: list[Accepted]) -> None:
        """Hand the committed tokens and their features to those who learn from them."""
        pairs = list(zip(batch, updates, strict=True))
        for generation, update in pairs:
            if generation.request.keep_features:
                generation.features.append(update.features)
        self.proposer.observe([update for generation, update in pairs if not generation.finish_reason])

    def _admit(self) -> list[Generation]:
        admitted = []
        for slot, occupant in enumerate(self.slots):
            if occupant is None and self.waiting:
                generation = self.slots[slot] = self.waiting.popleft()
                generation.slot = slot
                self.cache.truncate(slot, 0)
                admitted.append(generation)
        return admitted

    def _since(self, started: float) -> float:
        if self.target.lm.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started
