"""The data of one refresh: the new requests, the newest of them held out, and a share of earlier traffic."""

import heapq
import json
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from draftsmith.data.images.tokens import has_images
from draftsmith.data.limits import NothingSelected
from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, Source
from draftsmith.files import atomic
from draftsmith.progress import log
from draftsmith.train.batches.corpus import MANIFEST, Corpus

FEWEST_NEW_PROMPTS = 30  # of which a fifth are held out, so that a comparison has an interval
MOST_HELD_OUT, _HELD_OUT_SHARE = 48, 0.2
_MOST_CHARACTERS = 1 << 30  # of the newest requests, that one refresh takes
REMEMBERED_ROWS, _REMEMBERED_CHARACTERS = 4000, 1 << 28  # of each generation's traffic, for later ones


@dataclass(frozen=True)
class NewTraffic:
    rows: list[Row]  # the oldest first
    digests: list[str]  # of all new requests, also of those that there was no room for

    @classmethod
    def read(cls, sources: Sequence[Source], learnt: Collection[str]) -> "NewTraffic":
        """Requests are known by their content, so it does not matter how the logs have been rotated."""
        newest: list[tuple[float, int, int, Row]] = []
        digests, held = dict[str, None](), 0
        for reader in map(Reader, sources):
            try:
                for row in reader:
                    if (
                        key := xxh3_64_hexdigest((text := json.dumps(row.to_json())).encode())
                    ) in learnt or key in digests:
                        continue
                    digests[key], held = None, held + len(text)
                    heapq.heappush(newest, (row.logged.time or 0.0, len(digests), len(text), row))
                    while held > _MOST_CHARACTERS:
                        held -= heapq.heappop(newest)[2]
            except NothingSelected as reason:
                log(str(reason))
            reader.report()
        return cls([entry[-1] for entry in sorted(newest)], list(digests))

    @property
    def prompts(self) -> int:
        return len({row.content_key() for row in self.rows})

    def split(self, is_seen: Callable[[Row], bool]) -> tuple[list[Row], list[Row]]:
        """Return the rows to train on, and the newest whose opening prompt neither those nor earlier training have."""
        wanted, held_out = min(MOST_HELD_OUT, int(_HELD_OUT_SHARE * self.prompts)), dict[str, Row]()
        for row in reversed(self.rows):
            if len(held_out) < wanted and not is_seen(row):
                held_out.setdefault(row.content_key(), row)
        return [row for row in self.rows if row.content_key() not in held_out], list(held_out.values())


def trained_rows(run: Path) -> list[Row]:
    """Return some of the examples that a run trained on, if it still has them. Their answers are likely cached."""
    if not (run / "corpus" / MANIFEST).is_file():
        return []
    examples = Corpus(run / "corpus").training
    first = map(examples.__getitem__, range(min(len(examples), REMEMBERED_ROWS)))  # They are in a shuffled order.
    return [
        Row(input_ids=example.tokens, loss_mask=example.mask) for example in first if not has_images(example.tokens)
    ]


def remember(file: Path, rows: Sequence[Row]) -> None:
    """Keep a random sample of the rows."""
    kept, characters = [], 0
    for row in random.Random(0).sample(rows, min(len(rows), REMEMBERED_ROWS)):
        if (characters := characters + len(json.dumps(row.to_json()))) <= _REMEMBERED_CHARACTERS:
            kept.append(row)
    write_rows(file, kept)


def in_turns(files: Iterable[Path], count: int) -> list[Row]:
    """Take rows from the files in turns, so that the first generation's traffic counts as much as the last one's."""
    readers = [Reader(Source(path=str(file))) for file in files if file.is_file() and file.stat().st_size]
    return list(islice(filter(None, chain.from_iterable(zip_longest(*readers))), count))


def write_rows(file: Path, rows: Iterable[Row]) -> None:
    with atomic(file) as partial, partial.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(row.to_json(with_category=True)) + "\n" for row in rows)
