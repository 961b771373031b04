"""Telling a drafter what the target accepted, but only once it is asked to draft."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from draftsmith.heads.base import Accepted, Session
from draftsmith.models.model import Features


class Feed:
    """A resting drafter costs nothing, and reads all that it missed in one pass."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._unread: dict[int, list[Accepted]] = {}  # by slot

    def add(self, updates: Iterable[Accepted]) -> None:
        for update in updates:
            self._unread.setdefault(update.slot, []).append(update)

    def drop(self, slot: int) -> None:
        self._unread.pop(slot, None)

    def catch_up(self, slots: Sequence[int]) -> None:
        """Read the backlog of those that rested, so that it is not taken for the cost of one round's draft."""
        if any(len(self._unread.get(slot, ())) > 1 for slot in slots):
            self.read(slots)

    def first(self, slots: Sequence[int]) -> Tensor:
        self.read(slots)
        return self.session.first(slots)

    def read(self, slots: Sequence[int]) -> None:
        if updates := [_joined(self._unread.pop(slot)) for slot in slots if slot in self._unread]:
            self.session.observe(updates)


def _joined(updates: list[Accepted]) -> Accepted:
    first, *later = updates
    if not later:
        return first
    tokens = [*first.tokens, *(token for update in later for token in update.tokens[1:])]
    return Accepted(first.slot, first.start, tokens, Features.join([update.features for update in updates]))
