"""Telling a drafter what the target accepted, but only once it is asked to draft."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from draftsmith.heads.base import Accepted, Session
from draftsmith.target.model import Features


class Feed:
    """A resting drafter costs nothing, and reads all that it missed in one pass."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._unread: dict[int, list[Accepted]] = {}  # by slot

    def add(self, updates: Iterable[Accepted]) -> None:
        """A new sequence is read at once, so that its prompt counts toward the time to its first token."""
        begun = []
        for update in updates:
            if update.start:
                self._unread.setdefault(update.slot, []).append(update)
            else:
                self._unread[update.slot] = [update]
                begun.append(update.slot)
        self._read(begun)

    def catch_up(self, slots: Sequence[int]) -> None:
        """Read the backlog of those that rested, so that it is not taken for the cost of one round's draft."""
        if any(len(self._unread.get(slot, ())) > 1 for slot in slots):
            self._read(slots)

    def first(self, slots: Sequence[int]) -> Tensor:
        self._read(slots)
        return self.session.first(slots)

    def _read(self, slots: Sequence[int]) -> None:
        if updates := [_joined(self._unread.pop(slot)) for slot in slots if slot in self._unread]:
            self.session.observe(updates)


def _joined(updates: list[Accepted]) -> Accepted:
    first, *later = updates
    if not later:
        return first
    tokens = [*first.tokens, *(token for update in later for token in update.tokens[1:])]
    return Accepted(first.slot, first.start, tokens, Features.join([update.features for update in updates]))
