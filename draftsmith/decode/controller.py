"""Sizing each round's drafts for the most tokens per second.

Everything is weighed in tokens: a second is worth the tokens that decoding has lately made in one. A node or a
drafting step is taken if the tokens that it is expected to add exceed that price of its time, which in the long run
maximises tokens per second. The choices depend on clocks and on emitted tokens, and never on a draw still to be made.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from draftsmith.decode.calibration import Calibration
from draftsmith.decode.costs import PassCosts

_RATE = 0.1  # of the running means
_NODES_PRICED = 5  # for each sequence; the floor is their mean price
_LOWEST_FLOOR, _HIGHEST_FLOOR = 0.02, 0.95
_SHORTEST_REST, _LONGEST_REST = 8, 64  # rounds
_PATIENCE = 1.0  # tokens that a drafter may lose on a sequence before it rests


@dataclass(frozen=True, slots=True)
class Prices:
    """One round's, in tokens."""

    node: float  # of verifying one more, roughly
    step: float  # of one more drafting step for the whole batch


@dataclass(slots=True)
class Account:
    """Whether the drafter pays on one sequence. If not, it rests, and is tried again ever more rarely."""

    balance: float = _PATIENCE
    rest: int = _SHORTEST_REST
    wakes: int = 0  # at this round

    def book(self, profit: float, now: int) -> None:
        self.balance = min(self.balance + profit, 2 * _PATIENCE)
        if self.balance >= _PATIENCE:
            self.rest = _SHORTEST_REST
        elif self.balance < 0:
            # At a multiple of the rest, so that the sequences of a batch wake together and share their steps.
            self.wakes = (now // self.rest + 1) * self.rest
            self.balance, self.rest = 0.0, min(2 * self.rest, _LONGEST_REST)


class Controller:
    """What has been learnt about one target and drafter on this machine. It outlives the sequences."""

    def __init__(self) -> None:
        self.costs = PassCosts()
        self.calibrations: defaultdict[float, Calibration] = defaultdict(Calibration)  # by rounded temperature
        self.first_chance = 0.5  # of the drafter's likeliest token, where lookup does not have it too
        self._step_seconds: dict[int, float] = {}  # by the batch size's bit length, as is the next
        self._gains: defaultdict[int, list[float]] = defaultdict(lambda: [1.0, 1.0])  # tokens, and time in plain steps

    def prices(self, sequences: int) -> Prices | None:
        """None until a plain round has been timed."""
        if not self.costs.knows(sequences):
            return None
        nodes = max(1, min(_NODES_PRICED * sequences, self.costs.most_rows // 2 - sequences))
        slope = (self.costs.seconds(sequences + nodes) - self.costs.seconds(sequences)) / nodes
        floor = min(max(self.worth(slope, sequences), _LOWEST_FLOOR), _HIGHEST_FLOOR)
        return Prices(floor, self.worth(self._step_seconds.get(sequences.bit_length(), 0.0), sequences))

    def worth(self, seconds: float, sequences: int) -> float:
        tokens, steps = self._gains[sequences.bit_length()]
        return seconds * max(1.0, tokens / steps) * sequences / self.costs.seconds(sequences)

    def drafting_cost(self, seconds: float, sequences: int) -> float:
        """One stall of the machine must not put a good drafter to rest, so a round is charged a token at most."""
        return min(self.worth(seconds, sequences), sequences)

    def nodes_to_verify(self, chances: Sequence[float], sequences: int) -> int:
        """How many of the batch's nodes, given their chances in descending order."""
        price, expected = self.worth(1.0, sequences), 0.0
        best, most = 0, -price * self.costs.seconds(sequences)
        for count, chance in enumerate(chances[: max(1, self.costs.most_rows - sequences)], start=1):
            expected += chance
            if (profit := expected - price * self.costs.seconds(sequences + count)) > most:
                best, most = count, profit
        return best

    def record_step(self, sequences: int, seconds: float) -> None:
        usual = self._step_seconds.get(sequences.bit_length(), seconds)
        self._step_seconds[sequences.bit_length()] = usual + _RATE * (min(seconds, 2 * usual) - usual)

    def record_guess(self, chance: float) -> None:
        self.first_chance += _RATE / 4 * (chance - self.first_chance)

    def record_round(self, sequences: int, rows: int, tokens: int, verify_seconds: float, seconds: float) -> None:
        self.costs.record(rows, verify_seconds)
        if self.costs.knows(sequences):
            means = self._gains[sequences.bit_length()]
            for index, value in enumerate((tokens / sequences, seconds / self.costs.seconds(sequences))):
                means[index] += _RATE / 4 * (value - means[index])
