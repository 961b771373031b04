"""How far each proposer's scores can be believed, learnt from what the target went on to write.

A head trained on little data promises more than it delivers, a good draft model less, and a match of four tokens
means more in code than in a story. Only emitted tokens feed this, so it cannot bias sampling.
"""

from collections import defaultdict
from collections.abc import Sequence

from draftsmith.decode.tree import Candidate, Claim

_PRIOR_WEIGHT = 3.0  # in promised acceptances
_MEMORY = 0.995  # of the older evidence, at each new piece


class Calibration:
    """For each kind of claim, the ratio of the acceptances that it delivered to those that it promised.

    A sequence has its own. It starts from the `shared` one if there is one, and teaches that too.
    """

    def __init__(self, shared: "Calibration | None" = None) -> None:
        self.shared = shared
        self.sums: defaultdict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def ratio(self, kind: tuple[str, int]) -> float:
        delivered, promised = self.sums[kind]
        prior = self.shared.ratio(kind) if self.shared else 1.0
        return (delivered + _PRIOR_WEIGHT * prior) / (promised + _PRIOR_WEIGHT)

    def settle(self, root: Candidate, emitted: Sequence[int]) -> None:
        """Every candidate beside the emitted path is now known to be right or wrong, verified or not."""
        node: Candidate | None = root
        for token in emitted:
            if node is None:
                return
            for child in node.children.values():
                for claim in child.claims:
                    self._note(claim, child.token == token)
            node = node.children.get(token)

    def _note(self, claim: Claim, right: bool) -> None:
        sums = self.sums[claim.kind]
        sums[:] = sums[0] * _MEMORY + right, sums[1] * _MEMORY + claim.score
        if self.shared:
            self.shared._note(claim, right)
