"""The loop of prefills and rounds. Generation, writing training data, evaluation and the server all drive it."""

import time
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

import torch

from draftsmith.decode.batching.memory import KVBudget, affordable_pages
from draftsmith.decode.batching.scheduler import Scheduler
from draftsmith.decode.batching.window import WindowPages
from draftsmith.decode.control import Controllers, limits_of, lookahead_of
from draftsmith.decode.logprobs import logprobs_of
from draftsmith.decode.outcome import Verdict
from draftsmith.decode.prefill import prefill
from draftsmith.decode.proposals.drafting import Drafting
from draftsmith.decode.proposals.lookup import PromptLookup
from draftsmith.decode.round import Round
from draftsmith.decode.runner import Runner, captures
from draftsmith.decode.sampling import NOT_FINITE
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.state import DeviceState
from draftsmith.decode.stats import Stats
from draftsmith.decode.tree import SOURCES, TARGET, Shape
from draftsmith.decode.verifier import Verifier
from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Drafter
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.attention.single_queries import suits_single_queries
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.options.decoding import NO_SPECULATION, Speculation

# One prefill pass takes at most this many tokens, which bounds the memory of its activations.
CPU_PREFILL_TOKENS, DEVICE_PREFILL_TOKENS = 1024, 8192
# A paused drafter may fall behind by at least the first number of positions. Catching up takes a pass, which is slow
# compared with a graph. With graphs, the slots therefore share the second number if that gives each of them more.
_SHORTEST_BACKLOG, _BACKLOG_OF_ALL_SLOTS = 32, 256
# After a draft overflows, a sequence takes plain steps. Their number doubles with each overflow, up to this.
_MOST_PLAIN_ROUNDS = 64
# The Triton kernel reads only the pages in use, so a wide block table costs nothing and saves captures.
_TRITON_TABLE_PAGES = 256


class Engine:
    """Holds up to `slots` sequences of any lengths. A finished sequence's slot goes to the next one waiting."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        speculation: Speculation = NO_SPECULATION,
        slots: int = 1,
        taps: Sequence[int] = (),
        controllers: Controllers | None = None,
        budget: KVBudget | None = None,
        verifier: Callable[[Target, Sequence[int], int], Verifier] = Verifier,
    ) -> None:
        self.target, self.drafter, self.speculation, self.slots = target, drafter, speculation, slots
        self.taps, self.limits = drafter.taps if drafter else taps, limits_of(speculation, drafter)
        self.controllers, self.budget = controllers or Controllers(), budget
        self.paused = False  # While this is set, rounds have no drafts.
        self.last_round: list[int] = []  # the tokens that each sequence gained, if the last step was a round

        lm = target.lm
        lookahead = lookahead_of(self.limits, speculation.adapts, drafter)
        graph = captures(target, drafter)
        ring_size = lookahead + max(_SHORTEST_BACKLOG, graph * _BACKLOG_OF_ALL_SLOTS // slots) if drafter else 0
        self.state, drafting = DeviceState(slots, lm.vocab_size, ring_size, lm.device), None
        rows = slots + 1  # The last row pads captured batches.
        if drafter:
            triton = (drafter.lm if isinstance(drafter, DraftModel) else lm).triton
            drafting = Drafting(drafter, drafter.new_pool(rows), triton, self.state, speculation.min_confidence)
        draws = speculation.draws_chains(bool(drafter))
        self.round = Round(verifier(target, self.taps, rows), drafting, self.state, draws)
        self.runner = Runner(self.round, target, graph, lookahead)
        self.pools = pools = [*self.round.verifier.pools, *([drafting.pool] if drafting else ())]
        affordable = budget.pages if budget else lambda: affordable_pages(pools)
        reuses = not any(pool.states for pool in pools)  # a recurrent state cannot be cut back to a prefix
        # Attention that follows the block table gains nothing from moving pages together.
        is_paged = lm.triton or (suits_single_queries(lm.device, lm.dtype) and not self.limits.nodes)
        window = None
        if drafter and drafter.window and drafter.reach:
            window = WindowPages(drafter.window, drafter.reach, slots, ring_size + lookahead)
        self._paged_alike = self.round.verifier.pools if window else pools  # These share the target's block table.
        self.scheduler = Scheduler(slots, lookahead, affordable, not is_paged, reuses, window)
        self._allocate()

    def __len__(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    @property
    def execution(self) -> str:
        return "graph" if self.runner.replays else "eager"

    def clock(self) -> float:
        """The time in seconds, without that spent on capturing graphs, which is no part of any round's cost."""
        return time.perf_counter() - self.runner.capture_seconds

    def generations(self) -> list[Generation]:
        """The sequences that are running or waiting."""
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, request: Request) -> Generation:
        generation, settings = Generation(request, self.target), self.speculation
        if self.limits.lookup:
            generation.lookup = PromptLookup(generation.tokens, settings.prompt_lookup_min, settings.prompt_lookup_max)
        self.scheduler.waiting.append(generation)
        return generation

    def remove(self, generation: Generation) -> None:
        """Stop work on a sequence, finished or not."""
        self.scheduler.remove(generation)

    def reset(self) -> None:
        """After a step has failed, drop every sequence and cached prefix. The pool stays where it is."""
        self.scheduler.reset(min((pool.pages for pool in self._paged_alike), default=1))

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        """Decode all the requests to their ends. The first one that fails raises its error."""
        generations = [self.add(request) for request in requests]
        while len(self):
            for generation in self.step():
                if generation.error:
                    raise DraftsmithError(generation.error)
        return generations

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Run a prefill or a round, and return the sequences that finished. With a budget, the two alternate."""
        started, scheduler = self.clock(), self.scheduler
        if refused := scheduler.schedule():
            return refused
        self._allocate()
        batch = [generation for generation in scheduler.running if generation not in scheduler.prefilling]
        if scheduler.prefilling and (self.last_round or not (batch and self.budget)):
            batch = self._prefill(started)
        else:
            # Sequences that overflowed take a separate plain step, so that the others can keep their drafts.
            self.last_round, recovering = [], [generation for generation in batch if generation.plain_rounds]
            if others := [generation for generation in batch if not generation.plain_rounds]:
                self._decode(others, started, self.paused)
            if recovering:
                self._decode(recovering, self.clock(), plain=True)
        now = time.perf_counter()
        for generation in batch:
            generation.times += [now] * (len(generation.sources) - len(generation.times))
            if generation.finish_reason:
                self.remove(generation)
        return [generation for generation in batch if generation.finish_reason]

    def _decode(self, batch: list[Generation], started: float, plain: bool) -> None:
        controller = self.controllers.get(self.speculation, self.limits, self.runner.graph)
        shape = Shape() if plain else controller.plan(batch)
        outcome, features = self.runner.run(batch, shape, controller)
        ran = self.clock()
        drafting = outcome.draft_seconds / len(batch)
        shares = (ran - started) / len(batch), drafting, outcome.seconds / len(batch) - drafting

        counts = []
        for generation, verdict in zip(batch, outcome.verdicts, strict=True):
            if shape.nodes and NOT_FINITE in verdict.tokens:
                self._take_back(generation)
                counts.append(0)
                continue
            generation.plain_rounds = max(0, generation.plain_rounds - 1)
            counts.append(count := _extend(generation, verdict, shares))
            if outcome.steps or not self.drafter:
                generation.draft_cache_length = len(generation.tokens) - 1 - (count if self.drafter else 0)
        self.last_round += counts
        if not plain:
            outcome.seconds += self.clock() - ran
            controller.record(batch, outcome)
        width, kept = len(features) // len(batch), self._on_host(features, batch)
        for row, (generation, count) in enumerate(zip(batch, counts, strict=True)):
            if kept and generation.request.keep_features:
                generation.features.append(kept[row * width : row * width + count])
        self._score(batch, features, range(0, len(features), width))

    def _take_back(self, generation: Generation) -> None:
        """Undo a round whose logits were not finite, and let plain steps tell whether the answer itself overflows.

        A rejected draft token may be to blame, since attention multiplies what it masks by 0, which keeps a NaN.
        The round has changed the sequence's state on the device, so it is prefilled again from its cached pages.
        """
        self.scheduler.requeue(generation)
        generation.plain_rounds = min(2**generation.overflows, _MOST_PLAIN_ROUNDS)
        generation.overflows += 1

    def _prefill(self, started: float) -> list[Generation]:
        scheduler, chunks, self.last_round = self.scheduler, {}, []
        allowance = CPU_PREFILL_TOKENS if self.state.device.type == "cpu" else DEVICE_PREFILL_TOKENS
        allowance = self.budget.prefill_tokens if self.budget else allowance
        for generation in scheduler.prefilling:
            if allowance > 0 and (count := generation.chunk(allowance)):
                chunks[generation], allowance = count, allowance - count
        batch, counts = list(chunks), list(chunks.values())
        kept = self._on_host(features := prefill(self.round, batch, counts), batch)
        self._score(batch, features, [end - 1 for end in accumulate(counts)])
        spent = Stats(prefill_seconds=(self.clock() - started) / len(batch))
        for index, generation in enumerate(batch):
            generation.stats += spent
            if kept and generation.request.keep_features:
                generation.features.append(kept[sum(counts[:index]) : sum(counts[: index + 1])])
            if generation.prefilled == generation.to_prefill and not generation.error:
                scheduler.end_prefill(generation)
        return batch

    def _score(self, batch: Sequence[Generation], features: Features, starts: Sequence[int]) -> None:
        """Give the newest tokens their log-probabilities, if they are wanted. Their features begin at `starts`."""
        wanted = [
            (generation, start + at, token, generation.sampling.logprobs)
            for generation, start in zip(batch, starts, strict=True)
            if generation.sampling.logprobs is not None
            for at, token in enumerate(generation.tokens[len(generation.request.prompt) + len(generation.logprobs) :])
        ]
        if wanted:
            generations, rows, tokens, listed = zip(*wanted, strict=True)
            scored = logprobs_of(self.target.lm, features.hidden[list(rows)], tokens, listed)
            for generation, logprob in zip(generations, scored, strict=True):
                generation.logprobs.append(logprob)

    @staticmethod
    def _on_host(features: Features, batch: Sequence[Generation]) -> Features | None:
        """Copy the features to the host if any request keeps them. Those of long answers would soon fill a GPU."""
        if not any(generation.request.keep_features for generation in batch):
            return None
        joined = torch.cat([features.hidden, features.tapped], dim=1).cpu()
        return Features(*joined.tensor_split([features.hidden.shape[1]], dim=1))

    def _allocate(self) -> None:
        """Apply the scheduler's decisions on the device: grow the pools, move pages and update the block table."""
        blocks, window, state = self.scheduler.blocks, self.scheduler.window, self.state
        moves, changed = self.scheduler.take_changes()
        for pool in self.pools:
            if pool.pages < (
                pages := window.blocks.pages if window and pool not in self._paged_alike else blocks.pages
            ):
                self.runner.forget_graphs()
                pool.grow(pages)
        if moves:
            entries = torch.tensor([list(moves.values()), list(moves)], device=state.device)[:, :, None] * PAGE
            for pool in self._paged_alike:
                pool.copy(*(entries + torch.arange(PAGE, device=state.device)).flatten(1))
        if changed:
            if (longest := max(len(generation.pages) for generation in changed)) > state.table.shape[1]:
                self.runner.forget_graphs()
                state.widen_table(max(1 << longest.bit_length(), _TRITON_TABLE_PAGES * self.target.lm.triton))
            state.set_pages(changed)


def share_memory(engines: Collection[Engine]) -> None:
    """Let engines that exist side by side have equally many pages. Otherwise the first to grow would take the most."""
    pages = affordable_pages([pool for engine in engines for pool in engine.pools])
    for engine in engines:
        engine.scheduler.capacity = lambda: pages


def _extend(generation: Generation, verdict: Verdict, seconds: tuple[float, float, float]) -> int:
    """Add a round's tokens and statistics to the answer. Returns how many tokens it took before it ended."""
    count = generation.extend(verdict.tokens, [*(SOURCES[code] for code in verdict.sources), TARGET])
    if count:
        rejected = verdict.rejected and count == len(verdict.tokens)
        generation.stats += Stats.of_round(verdict.drafted, verdict.depth, count - 1, rejected, *seconds)
    return count
