"""Making a round's drafts, one depth per drafter step, for a whole batch at once."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from draftsmith.decode.calibration import Calibration
from draftsmith.decode.controller import Controller, Prices
from draftsmith.decode.feed import Feed
from draftsmith.decode.growth import EXPANSIONS, SampledChain, Tree
from draftsmith.decode.lookup import PromptLookup
from draftsmith.decode.sequence import Generation
from draftsmith.decode.settings import Speculation
from draftsmith.decode.tree import Candidate, Draft, as_draft
from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Accepted, Drafter, Node
from draftsmith.models.cache import KVCache

_DEEPEST_TREE = 12
# Greedy decoding takes the target's likeliest token, which a sharpened guess at its distribution scores better.
_COLDEST_SCORES = 0.7

Growing = Tree | SampledChain


@dataclass
class Clock:
    """The time spent on drafts, and the part of it in the steps after each one's first."""

    rounds: int = 0
    seconds: float = 0.0
    steps: int = 0
    step_seconds: float = 0.0


class Proposer:
    """Makes every round's drafts, from a drafter, from prompt lookup, from both or from neither."""

    def __init__(
        self, drafter: Drafter | None, speculation: Speculation, slots: int, vocab_size: int, controller: Controller
    ) -> None:
        self.drafter, self.speculation, self.vocab_size = drafter, speculation, vocab_size
        self.feed = Feed(drafter.session(slots)) if drafter else None
        self.uses_lookup = speculation.uses_lookup(drafter is not None)
        self.controller = controller if speculation.adapts and (drafter or self.uses_lookup) else None
        self.clock = Clock()
        self.paused = False
        self._roots: dict[int, Candidate] = {}  # by slot: this round's candidates
        chain = speculation.num_speculative_tokens
        if chain and drafter and drafter.max_depth and chain > drafter.max_depth and not self.uses_lookup:
            raise DraftsmithError(
                f"This drafter drafts at most {drafter.max_depth} tokens ahead, not {chain}. "
                "Lower num_speculative_tokens, or add lookup."
            )

    @property
    def caches(self) -> list[KVCache]:
        return [cache] if self.feed and (cache := self.feed.session.cache) else []

    @property
    def room(self) -> int:
        """The most entries that a round adds to a sequence in any cache."""
        size = self.speculation.shape(1, 0.0).size if self.drafter or self.uses_lookup else 0
        return 1 + size * (EXPANSIONS if self.caches and not self.speculation.num_speculative_tokens else 1)

    def begin(self, generation: Generation) -> None:
        """Take on a new sequence. With a fixed size its drafts depend on nothing else, so its counts repeat."""
        if self.uses_lookup:
            generation.lookup = PromptLookup(self.speculation.prompt_lookup_min, self.speculation.prompt_lookup_max)
        if self.controller:
            generation.calibration = Calibration(
                self.controller.calibrations[round(generation.sampling.temperature, 1)]
            )

    def end(self, generation: Generation) -> None:
        if self.feed:
            self.feed.drop(generation.slot)

    def read(self, generations: Sequence[Generation], updates: Sequence[Accepted]) -> None:
        """A prompt is read at once, so that it counts toward the time to the first token, and can be shared."""
        if self.drafter and self.feed:
            limit, slots = self.drafter.context_length or 2**31, [update.slot for update in updates]
            for slot in slots:
                self.feed.drop(slot)  # what a preempted sequence left
            self.feed.add(update for update in updates if update.start + len(update.tokens) <= limit)
            self.feed.read(slots)

    def observe(self, generations: Sequence[Generation], updates: Sequence[Accepted]) -> None:
        for generation, update in zip(generations, updates, strict=True):
            if root := self._roots.pop(update.slot, None):
                generation.calibration.settle(root, update.tokens[1:])
        if self.drafter and self.feed:
            limit = self.drafter.context_length
            self.feed.add(
                update
                for generation, update in zip(generations, updates, strict=True)
                if not generation.finish_reason and (limit is None or len(generation.tokens) <= limit)
            )

    def propose(self, generations: Sequence[Generation]) -> list[Draft]:
        started = time.perf_counter()
        drafts = self._propose(generations)
        self.clock.rounds += 1
        self.clock.seconds += time.perf_counter() - started
        return drafts

    def _propose(self, generations: Sequence[Generation]) -> list[Draft]:
        prices = self.controller.prices(len(generations)) if self.controller else None
        if self.paused or not (self.drafter or self.uses_lookup) or (self.controller and not prices):
            return [Draft.empty(generation.tokens[-1]) for generation in generations]
        drafts = [self._plant(generation, prices) for generation in generations]
        growing = [each for each in drafts if self._reach(each) > 0]
        if self.controller and prices:
            trees = [each for each in drafts if isinstance(each, Tree)]
            self._grow_where_it_pays(self.controller, [tree for tree in trees if tree in growing], prices)
            return self._pruned(self.controller, trees)
        self._grow(growing, None)
        return [as_draft(each.best) if isinstance(each, Tree) else each.draft() for each in drafts]

    def _plant(self, generation: Generation, prices: Prices | None) -> Growing:
        # The last token of a round is the target's own. The floor is low, since some nodes are cheaper than the mean.
        shape = self.speculation.shape(generation.remaining - 1, prices.node * 0.6 if prices else 0.0)
        if self.speculation.samples_chain(generation.sampling, self.drafter is not None):
            return SampledChain(generation, shape, self.vocab_size)
        root = self._roots[generation.slot] = Candidate(generation.tokens[-1])
        if generation.lookup:
            generation.lookup.offer(generation.tokens, root, shape, generation.calibration.ratio)
        return Tree(generation, shape, root)

    def _grow_where_it_pays(self, controller: Controller, trees: list[Tree], prices: Prices) -> None:
        awake = [tree for tree in trees if tree.generation.account.wakes <= self.clock.rounds]
        # Where lookup is all but sure, the drafter has too little to add. Whether it pays elsewhere, accounts tell.
        awake = [tree for tree in awake if not tree.root.children or tree.promise(1.0, 0.0) > prices.step / len(trees)]
        if not (awake and self.feed):
            return
        self.feed.catch_up([tree.generation.slot for tree in awake])
        started = time.perf_counter()
        self._grow(awake, prices)
        cost = controller.drafting_cost(time.perf_counter() - started, len(self._roots)) / len(awake)
        for tree in awake:
            tree.generation.account.book(tree.surplus(prices.node) - cost, self.clock.rounds)

    def _grow(self, growing: Sequence[Growing], prices: Prices | None) -> None:
        if not (growing and self.feed):
            return
        logits = self.feed.first([each.generation.slot for each in growing])
        frontiers, depth = self._branch(growing, logits, [1] * len(growing), 1), 1
        while wanted := self._worth_extending(frontiers, depth, prices):
            depth, started = depth + 1, time.perf_counter()
            logits = self.feed.session.extend([node for nodes in wanted.values() for node in nodes])
            frontiers = self._branch(list(wanted), logits, [len(nodes) for nodes in wanted.values()], depth)
            self.clock.steps += 1
            self.clock.step_seconds += (seconds := time.perf_counter() - started)
            if self.controller:
                self.controller.record_step(len(self._roots), seconds)

    def _branch(
        self,
        growing: Sequence[Growing],
        logits: Tensor,  # [the frontiers' nodes, draft vocabulary]
        sizes: Sequence[int],
        depth: int,
    ) -> dict[Growing, list[Node]]:
        """Each draft's new frontier. The top tokens of the whole batch leave the device together."""
        assert self.drafter is not None
        ids = self.drafter.vocabulary.to(logits.device)
        heats = [max(_COLDEST_SCORES, each.generation.sampling.temperature) for each in growing]
        by_row = logits.new_tensor([heat for heat, size in zip(heats, sizes, strict=True) for _ in range(size)])
        top, columns = (logits / by_row[:, None]).softmax(dim=-1).topk(min(growing[0].shape.branches, len(ids)))
        tokens, scores = ids[columns].tolist(), top.tolist()
        frontiers: dict[Growing, list[Node]] = {}
        start = 0
        for each, size in zip(growing, sizes, strict=True):
            rows = slice(start, start := start + size)
            if isinstance(each, SampledChain):
                frontiers[each] = each.grow(logits[rows.start], ids, depth)
                continue
            frontiers[each] = each.grow(tokens[rows], scores[rows], depth)
            if self.controller and depth == 1 and not (guess := each.root.children[tokens[rows][0][0]]).looked_up:
                self.controller.record_guess(guess.chance)
        return frontiers

    def _worth_extending(
        self, frontiers: dict[Growing, list[Node]], depth: int, prices: Prices | None
    ) -> dict[Growing, list[Node]]:
        least = self.speculation.min_confidence or 0.0
        wanted = {
            each: nodes for each, nodes in frontiers.items() if nodes and depth < self._reach(each)
            if each.confidence >= least
        }  # fmt: skip
        if not (self.controller and prices):
            return wanted
        first = self.controller.first_chance
        promises = {each: each.promise(first, prices.node) for each in wanted if isinstance(each, Tree)}
        return (
            {each: wanted[each] for each in promises if promises[each]} if sum(promises.values()) > prices.step else {}
        )

    def _pruned(self, controller: Controller, trees: list[Tree]) -> list[Draft]:
        """The likeliest nodes of the whole batch, as many as pay for their share of the pass."""
        ranked = sorted((-node.chance, index) for index, tree in enumerate(trees) for node in tree.best[1:])
        count = controller.nodes_to_verify([-chance for chance, _ in ranked], len(trees))
        kept = Counter(index for _, index in ranked[:count])
        return [as_draft(tree.best[: 1 + kept[index]]) for index, tree in enumerate(trees)]

    def _reach(self, draft: Growing) -> int:
        """How deep the drafter itself may go."""
        if self.drafter is None:
            return 0
        limits = [draft.shape.depth, self.drafter.max_depth or self.speculation.num_speculative_tokens or _DEEPEST_TREE]
        if self.drafter.context_length is not None:
            limits.append(self.drafter.context_length - len(draft.generation.tokens) + 1)
        return min(limits)
