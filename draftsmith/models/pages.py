"""Which page of the KV cache holds what, and where it lies. Bookkeeping only: the cache moves the contents.

The pool is divided into one lane for each slot, and a slot's pages are at home when they begin its lane, in order.
Attention then reads them in place, and neighbouring slots in one call. Every other page lies wherever there is room.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

PAGE = 16  # entries


def pages_for(entries: int) -> int:
    return -(-entries // PAGE)


class Pages:
    """A pool of `count` pages, or one that grows on demand. Owners below `slots` are slots; others only hold pages."""

    def __init__(self, slots: int, count: int | None = None) -> None:
        self.slots, self.bounded = slots, count is not None
        self.lane = 0  # pages
        self.tables: defaultdict[int, list[int]] = defaultdict(list)  # by owner
        self.free: list[int] = []
        self._users: list[int] = []  # by page
        self._places: list[int] = []  # by page
        self._occupants: list[int] = []  # by place
        # By page, where its contents lie until the moves are taken; None if it has none yet.
        self._origins: dict[int, int | None] = {}
        self._add(count or 0)

    def __len__(self) -> int:
        return len(self._users)

    def places(self, owner: int) -> list[int]:
        return [self._places[page] for page in self.tables[owner]]

    def at_home(self, slot: int) -> bool:
        table, home = self.tables[slot], slot * self.lane
        return len(table) <= self.lane and table == self._occupants[home : home + len(table)]

    def borrowed(self, slot: int) -> list[int]:
        """The indices of the slot's pages that are at home in another slot's lane."""
        return [index for index, page in enumerate(self.tables[slot]) if self._lodges(page) not in (None, slot)]

    def grow(self, owner: int, count: int) -> None:
        table = self.tables[owner]
        table += [self._take(None) for _ in range(count - len(table))]

    def shrink(self, owner: int, count: int) -> None:
        table = self.tables[owner]
        while len(table) > count:
            self._drop(table.pop())
        if not table:
            del self.tables[owner]

    def share(self, source: int, owner: int, count: int) -> None:
        """Make the first `count` pages of `source` all that `owner` has."""
        shared = self.tables[source][:count]
        for page in shared:
            self._users[page] += 1
        self.shrink(owner, 0)
        self.tables[owner] = shared

    def separate(self, owner: int, indices: Iterable[int]) -> None:
        """Give the owner its own copies of these pages, where it shares them."""
        table = self.tables[owner]
        for index in indices:
            if self._users[page := table[index]] > 1:
                table[index] = self._take(self._origins.get(page, self._places[page]))
                self._drop(page)

    def compact(self, slots: Sequence[int]) -> None:
        """Bring home the pages of these slots, as far as their lanes and what they share allow."""
        self._size_lanes()
        for slot in slots:
            if not self.at_home(slot) and len(self.tables[slot]) <= self.lane:
                for place, page in enumerate(self.tables[slot], start=slot * self.lane):
                    if self._places[page] != place and self._lodges(page) is None:
                        self._swap(page, self._occupants[place])

    def take_moves(self) -> list[tuple[int, int]]:
        """From which place to which the contents must be copied, all at once."""
        origins, self._origins = self._origins, {}
        moves = ((origin, self._places[page]) for page, origin in origins.items() if origin is not None)
        return [(origin, place) for origin, place in moves if origin != place]

    def _size_lanes(self) -> None:
        used = [slot for slot in range(self.slots) if self.tables.get(slot)]
        longest, lanes = max((len(self.tables[slot]) for slot in used), default=0), max(used, default=0) + 1
        if not self.bounded:
            if longest > self.lane:
                self.lane = max(longest, self.lane * 3 // 2)
                self._add(self.lane * self.slots - len(self))
        elif longest > self.lane or lanes * self.lane > len(self):
            # A long sequence may have the lanes of idle slots, if that is enough for it.
            even, widest = len(self) // self.slots, len(self) // lanes
            self.lane = widest if even < longest <= widest else even

    def _lodges(self, page: int) -> int | None:
        """The slot in whose lane this page is at home."""
        slot, index = divmod(self._places[page], self.lane or 1)
        table = self.tables.get(slot, []) if 0 <= slot < self.slots else []
        return slot if table[index : index + 1] == [page] else None

    def _take(self, origin: int | None) -> int:
        if not self.free:
            assert not self.bounded, "the scheduler makes room before a pass"
            self._add(1)
        page = self.free.pop()
        self._users[page], self._origins[page] = 1, origin
        return page

    def _drop(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._origins.pop(page, None)
            self.free.append(page)

    def _swap(self, *pages: int) -> None:
        places = [self._places[page] for page in pages]
        for page, old, new in zip(pages, places, reversed(places), strict=True):
            if self._users[page]:
                self._origins.setdefault(page, old)
            self._places[page], self._occupants[new] = new, page

    def _add(self, count: int) -> None:
        new = range(len(self), len(self) + count)
        self._users += [0] * len(new)
        for each in self._places, self._occupants, self.free:
            each += new
