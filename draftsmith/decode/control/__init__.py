"""Sizing each round's drafts. `Controller` keeps to a fixed size, and `AdaptiveController` learns the fastest one."""

from draftsmith.decode.control.adaptive import AdaptiveController
from draftsmith.decode.control.controller import Controller
from draftsmith.decode.control.shapes import MOST_EXPANSIONS
from draftsmith.decode.tree import Shape
from draftsmith.errors import DraftsmithError
from draftsmith.heads.base import Drafter
from draftsmith.options.decoding import PRESETS, Speculation

_DEEPEST_TREE, _SHALLOWEST_FIXED_TREE = 12, 6


def limits_of(speculation: Speculation, drafter: Drafter | None) -> Shape:
    """The largest drafts that these settings allow."""
    lookup, chain = speculation.uses_lookup(drafter is not None), speculation.num_speculative_tokens
    preset = PRESETS[speculation.preset]
    nodes = chain or speculation.tree_size or preset.nodes
    width = 1 if chain else min(nodes, preset.branches)
    if drafter is None:
        return Shape(nodes, 0, width, True) if lookup else Shape()
    if chain and drafter.max_depth and chain > drafter.max_depth and not lookup:
        raise DraftsmithError(
            f"This drafter drafts at most {drafter.max_depth} tokens ahead, not {chain}. "
            "Lower num_speculative_tokens, or add lookup."
        )
    deepest = chain or _DEEPEST_TREE
    if speculation.tree_size and width > 1:  # A graph takes every step, though the last ones seldom add to a tree.
        deepest = min(max(_SHALLOWEST_FIXED_TREE, nodes // 8), _DEEPEST_TREE)
    return Shape(nodes, min(nodes, drafter.max_depth or deepest), width, lookup)


def lookahead_of(limits: Shape, adapts: bool, drafter: Drafter | None) -> int:
    """The most entries that a round may write after a sequence's tokens, in the target's or the drafter's cache."""
    beam = limits.width * (limits.depth - 1)
    return 1 + max(limits.nodes, min(beam, MOST_EXPANSIONS) if adapts else beam, drafter.block_size if drafter else 0)


class Controllers:
    """What has been learnt about one target and drafter on this machine. It outlives sequences and engines."""

    def __init__(self) -> None:
        self._made: dict[tuple[Shape, bool, bool, bool], Controller] = {}

    def get(self, speculation: Speculation, limits: Shape, graph: bool) -> Controller:
        adapts, gated = speculation.adapts and limits.nodes > 0, bool(speculation.min_confidence)
        if (key := (limits, adapts, gated, graph)) not in self._made:
            self._made[key] = AdaptiveController(limits, eager=not graph) if adapts else Controller(limits, gated)
        return self._made[key]
