"""How far a drafter's probabilities can be believed on one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

_SUREST = 0.98


@dataclass
class Trust:
    """The ratio of the drafter's right first guesses to the number that its own probabilities promised.

    A head trained on little data promises about twice what it delivers, and a good draft model rather less than it
    does. Only emitted tokens feed this, so it cannot bias sampling.
    """

    delivered: float = 1.5  # the prior: three promised guesses, half of them right
    promised: float = 3.0
    _open: tuple[int, int, float] | None = None  # the position, token and probability of the last guess

    def guess(self, tokens: Sequence[int], token: int, probability: float) -> None:
        """Note the guess at what follows `tokens`, which by now also show whether the last one was right."""
        if self._open:
            position, guessed, promise = self._open
            self.delivered += tokens[position] == guessed
            self.promised += promise
        self._open = len(tokens), token, probability

    def chances(self, probabilities: Sequence[float]) -> list[float]:
        """Those of a node's children, of which at most one can be right."""
        scale = min(self.delivered / self.promised, _SUREST / sum(probabilities))
        return [probability * scale for probability in probabilities]
