"""What a verifying pass costs on this machine, learnt from the rounds themselves."""

from bisect import bisect_left
from collections import defaultdict, deque
from statistics import median_low

_EXACT_ROWS = 16  # beyond this, passes of about the same size share their samples
_KEPT_SAMPLES, _FEWEST_SAMPLES = 5, 2
_LEVEL_RATE = 0.1


def _bucket(rows: int) -> int:
    if rows <= _EXACT_ROWS:
        return rows
    step = 1 << (rows.bit_length() - 3)
    return round(rows / step) * step


class PassCosts:
    """Seconds by the rows in a pass. The curve is not assumed to be a line: CPU kernels work in blocks of rows.

    What slows every size alike, such as a longer context or a busy machine, goes into `level`, so sizes that were
    timed at different moments stay comparable.
    """

    def __init__(self) -> None:
        self.level = 1.0
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_SAMPLES))
        self._rows: list[int] = []
        self._seconds: list[float] = []

    def record(self, rows: int, seconds: float) -> None:
        bucket = _bucket(rows)
        if bucket in self._rows:
            surprise = min(max(seconds / self.seconds(rows), 0.5), 1.5)
            self.level *= surprise**_LEVEL_RATE
        self._samples[bucket].append(seconds / self.level * (bucket / rows if rows > _EXACT_ROWS else 1))
        self._rows = sorted(size for size, samples in self._samples.items() if len(samples) >= _FEWEST_SAMPLES)
        self._seconds = [median_low(self._samples[size]) for size in self._rows]
        for index in reversed(range(len(self._rows) - 1)):  # fewer rows never cost more
            self._seconds[index] = min(self._seconds[index : index + 2])

    def knows(self, rows: int) -> bool:
        """Whether a pass of about this size, or a smaller one, has been timed."""
        return bool(self._rows) and self._rows[0] <= _bucket(rows)

    @property
    def most_rows(self) -> int:
        """The largest pass worth trying. Sizes beyond the known ones are taken to be free, and so get tried."""
        return 2 * self._rows[-1]

    def seconds(self, rows: int) -> float:
        above = bisect_left(self._rows, rows)
        if above in (0, len(self._rows)):
            return self.level * self._seconds[min(above, len(self._rows) - 1)]
        share = (rows - self._rows[above - 1]) / (self._rows[above] - self._rows[above - 1])
        return self.level * (self._seconds[above - 1] * (1 - share) + self._seconds[above] * share)
