"""The round loop. Generation, writing training data, evaluation and the server all drive this batch of sequences."""

import time
from collections.abc import Sequence

import torch

from draftsmith.decode.controller import Controller
from draftsmith.decode.drafting import Proposer
from draftsmith.decode.passes import Passes
from draftsmith.decode.scheduler import Budget, Scheduler
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.settings import PLAIN, Speculation
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import TARGET
from draftsmith.heads.base import Accepted, Drafter
from draftsmith.models.layout import Segment
from draftsmith.models.loading import Target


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
        budget: Budget | None = None,
        passes: type[Passes] = Passes,
    ) -> None:
        self.target, self.slots = target, slots
        self.taps = drafter.taps if drafter else taps
        self.passes = passes(target, slots, self.taps)
        self.proposer = Proposer(drafter, speculation, slots, target.lm.vocab_size, controller or Controller())
        self.scheduler = Scheduler([*self.passes.caches, *self.proposer.caches], slots, self.proposer.room, budget)
        self.last_round: list[int] = []  # the tokens that each sequence gained, if the last step was a round

    def __len__(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def generations(self) -> list[Generation]:
        """Those that are running or waiting."""
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, request: Request) -> Generation:
        generation = Generation(request, self.target)
        self.proposer.begin(generation)
        self.scheduler.waiting.append(generation)
        return generation

    def remove(self, generation: Generation) -> None:
        """Stop work on a sequence, finished or not."""
        if generation in self.scheduler.running:
            self.proposer.end(generation)
        self.scheduler.remove(generation)

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        generations = [self.add(request) for request in requests]
        while len(self):
            self.step()
        return generations

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Read prompts or run one round. Within a budget the two take turns. Returns the sequences that finished."""
        started, scheduler = time.perf_counter(), self.scheduler
        scheduler.schedule()
        batch = sorted((each for each in scheduler.running if each not in scheduler.reading), key=_slot)
        if scheduler.reading and (self.last_round or not (batch and scheduler.budget)):
            batch, self.last_round = self._read(), []
            spent = Stats(prefill_seconds=self._since(started) / len(batch))
        else:
            spent = self._round(batch, started)
        now = time.perf_counter()
        for generation in batch:
            generation.stats += spent
            generation.times += [now] * (len(generation.sources) - len(generation.times))
            if generation.finish_reason:
                self.remove(generation)
        return [generation for generation in batch if generation.finish_reason]

    def _round(self, batch: list[Generation], started: float) -> Stats:
        """Returns each sequence's share of the time."""
        drafts = self.passes.agree(self.proposer.propose(batch))
        drafting = self._since(started)

        features, verdicts = self.passes.verify(batch, drafts)
        verifying = self._since(started) - drafting

        updates = []
        parts = features.split([len(draft) for draft in drafts])
        for generation, draft, (path, token), part in zip(batch, drafts, verdicts, parts, strict=True):
            start = len(generation.tokens) - 1
            emitted = generation.extend(
                [*(draft.tokens[node] for node in path), token], [*(draft.sources[node] for node in path), TARGET]
            )
            kept = [0, *path][:emitted]
            self.passes.commit(generation.slot, kept)
            part = part[kept] if len(draft) > 1 else part
            updates.append(Accepted(generation.slot, start, generation.tokens[start:], part))
            rejected = emitted > len(path) and kept[-1] in draft.parents
            generation.stats += Stats.of_round(len(draft) - 1, max(draft.depths()), emitted - 1, rejected)
            if generation.request.keep_features:
                generation.features.append(part)
        self.proposer.observe(batch, updates)

        self.last_round = [len(update.features) for update in updates]
        seconds, count = self._since(started), len(batch)
        if controller := self.proposer.controller:
            controller.record_round(count, len(features), sum(self.last_round), verifying, seconds)
        return Stats(decode_seconds=seconds / count, draft_seconds=drafting / count, verify_seconds=verifying / count)

    def _read(self) -> list[Generation]:
        """Read what the cache lacks of the prompts, or the next chunk of that. Returns whose tokens were read."""
        scheduler, chains = self.scheduler, {}
        room = scheduler.budget.prefill_tokens if scheduler.budget else 2**62
        for generation in scheduler.reading:
            if tokens := generation.tokens[self.passes.committed(generation.slot) : generation.to_read][:room]:
                chains[generation] = Segment(generation.slot, tokens)
                room -= len(tokens)
        batch, updates = sorted(chains, key=_slot), []
        for generation, part, token in zip(batch, *self.passes.read(batch, [chains[g] for g in batch]), strict=True):
            end = self.passes.committed(generation.slot)
            if end == generation.to_read:
                scheduler.reading.remove(generation)
            if end == len(generation.tokens):
                generation.extend([token], [TARGET])
            if generation.request.keep_features:
                generation.features.append(part)
            updates.append(
                Accepted(generation.slot, end - len(part), generation.tokens[end - len(part) : end + 1], part)
            )
        self.proposer.read(batch, updates)
        return batch

    def _since(self, started: float) -> float:
        if self.target.lm.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started


def _slot(generation: Generation) -> int:
    return generation.slot
