"""The draft shapes that the controller chooses from.

Nodes, drafting steps and lookup vary independently, because their prices do. For a small target on a fast GPU, one
drafting step costs more than thirty nodes. In a large batch, a node for each sequence costs more than a step.
"""

from draftsmith.decode.tree import Shape

MOST_EXPANSIONS = 40  # The drafter extends at most this many nodes in a round. Each takes an entry of its cache.
_NODES, _STEPS = (1, 3, 7, 15, 32, 64), (0, 1, 2, 3, 5, 7, 12)


def shapes_within(limits: Shape) -> list[Shape]:
    """Plain decoding comes first, and every shape comes after all those that it contains."""
    shapes = [Shape()]
    for nodes in (min(most, limits.nodes) for most in _NODES):
        for depth in (min(steps, nodes, limits.depth) for steps in _STEPS):
            width = min(limits.width, (nodes + 1) // 2, MOST_EXPANSIONS // max(1, depth - 1))
            shapes += [Shape(nodes, depth, width, lookup) for lookup in (False, limits.lookup) if depth or lookup]
    return list(dict.fromkeys(shapes))


def contains(shape: Shape, other: Shape) -> bool:
    """Whether a round of this shape would accept whatever one of the `other` does."""
    return shape.nodes >= other.nodes and shape.depth >= other.depth and shape.lookup >= other.lookup
