"""The round loop. Generation, writing training data and evaluation all drive this one batch of sequences."""

import time
from collections import deque
from collections.abc import Sequence

import torch

from draftsmith.decode.controller import Controller
from draftsmith.decode.drafting import Proposer
from draftsmith.decode.prefixes import Prefixes
from draftsmith.decode.sequence import Generation, Request, choose
from draftsmith.decode.settings import PLAIN, Speculation
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import TARGET, Draft
from draftsmith.decode.verify import Verdict, verify
from draftsmith.heads.base import Accepted, Drafter, Head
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
        controller: Controller | None = None,
    ) -> None:
        self.target = target
        self.taps = drafter.taps if drafter else taps
        self.proposer = Proposer(drafter, speculation, slots, target.lm.vocab_size, controller or Controller())
        self.cache = KVCache(slots)
        self.prefixes = Prefixes(self.cache)
        self.slots: list[Generation | None] = [None] * slots
        self.waiting: deque[Generation] = deque()

    def __len__(self) -> int:
        return len(self.generations())

    def generations(self) -> list[Generation]:
        """Those that are running or waiting."""
        return [*filter(None, self.slots), *self.waiting]

    def add(self, request: Request) -> Generation:
        # A head needs the features of a prefix that a later sequence shares.
        generation = Generation(request, self.target, keeps_features=isinstance(self.proposer.drafter, Head))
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
            spent = Stats(prefill_seconds=self._since(started) / len(batch))
        else:
            batch = [generation for generation in self.slots if generation]
            spent = self._round(batch, started)
        now = time.perf_counter()
        for generation in batch:
            generation.stats += spent
            generation.times += [now] * (len(generation.sources) - len(generation.times))
            if generation.finish_reason:
                self.slots[generation.slot] = None
                generation.features = generation.features if generation.request.keep_features else []
        return [generation for generation in batch if generation.finish_reason]

    def _round(self, batch: list[Generation], started: float) -> Stats:
        """Returns each sequence's share of the time."""
        drafts = self.proposer.propose(batch)
        drafting = self._since(started)

        features, verdicts = self._verify(batch, drafts)
        verifying = self._since(started) - drafting

        updates = []
        parts = features.split([len(draft) for draft in drafts])
        for generation, draft, (path, token), part in zip(batch, drafts, verdicts, parts, strict=True):
            start = len(generation.tokens) - 1
            emitted = generation.extend(
                [*(draft.tokens[node] for node in path), token], [*(draft.sources[node] for node in path), TARGET]
            )
            kept = [0, *path][:emitted]
            self.cache.commit(generation.slot, kept)
            part = part[kept] if len(draft) > 1 else part
            updates.append(Accepted(generation.slot, start, generation.tokens[start:], part))
            rejected = emitted > len(path) and kept[-1] in draft.parents
            generation.stats += Stats.of_round(len(draft) - 1, max(draft.depths()), emitted - 1, rejected)
            if generation.keeps_features:
                generation.features.append(updates[-1].features)
        self.proposer.observe(batch, updates)

        seconds, count = self._since(started), len(batch)
        if controller := self.proposer.controller:
            tokens = sum(len(update.features) for update in updates)
            controller.record_round(count, len(features), tokens, verifying, seconds)
        return Stats(decode_seconds=seconds / count, draft_seconds=drafting / count, verify_seconds=verifying / count)

    def _verify(self, batch: list[Generation], drafts: list[Draft]) -> tuple[Features, list[Verdict]]:
        segments = [Segment(each.slot, draft.tokens, draft.parents) for each, draft in zip(batch, drafts, strict=True)]
        features = self.target.lm(segments, self.cache, self.taps)
        return features, verify(batch, drafts, self.target.lm.output(features.hidden))

    def _prefill(self, batch: list[Generation]) -> None:
        updates = []
        for generation, part, token in zip(batch, *self._read_prompts(batch), strict=True):
            generation.extend([token], [TARGET])
            if generation.keeps_features:
                generation.features[:] = [part := Features.join([*generation.features, part])]
            updates.append(Accepted(generation.slot, 0, list(generation.tokens), part))
        self.proposer.observe(batch, updates)

    def _read_prompts(self, batch: list[Generation]) -> tuple[list[Features], list[int]]:
        """The features of what the cache lacked of each prompt, and each answer's first token."""
        chains = [Segment(each.slot, each.tokens[self.cache.committed[each.slot] :]) for each in batch]
        parts = self.target.lm.prefill(chains, self.cache, self.taps)
        logits = self.target.lm.output(torch.stack([part.hidden[-1] for part in parts]))
        return parts, choose(batch, [()] * len(batch), logits)

    def _admit(self) -> list[Generation]:
        admitted: list[Generation] = []
        free = [slot for slot, occupant in enumerate(self.slots) if occupant is None]
        while free and self.waiting:
            cached, source = self.prefixes.best(self.waiting[0])
            if self.prefixes.should_wait(self.waiting[0], cached, admitted):
                break
            generation = self.waiting.popleft()
            generation.slot = source if cached and source in free else free[0]
            free.remove(generation.slot)
            self.slots[generation.slot] = generation
            self.prefixes.inherit(generation, cached, source)
            self.proposer.begin(generation)
            admitted.append(generation)
        return sorted(admitted, key=lambda generation: generation.slot)

    def _since(self, started: float) -> float:
        if self.target.lm.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started
