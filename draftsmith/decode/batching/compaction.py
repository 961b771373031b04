"""Keeping each sequence's pages contiguous, for the attention back end that can then read them in place.

The Triton kernel follows the block table, and needs none of this. A sequence that stays scattered is only slower.
"""

from collections.abc import Sequence

import numpy as np

from draftsmith.decode.batching.blocks import BlockManager
from draftsmith.decode.sequence import Generation
from draftsmith.models.attention.pool import pages_for

# While at most this share of the pool is used, shared pages are duplicated: one copy costs less than a gather per pass.
AMPLE = 0.85
_MOST_HEADROOM = 16  # A moved sequence leaves up to this many pages free before it, for its neighbour to grow into.

Moves = dict[int, int]  # maps each destination page to its source


def is_contiguous(pages: Sequence[int]) -> bool:
    return list(pages) == list(range(pages[0], pages[0] + len(pages)))


def compact(
    blocks: BlockManager, changed: Sequence[Generation], running: Sequence[Generation]
) -> tuple[Moves, Sequence[Generation]]:
    """Returns the moves, which must be made all at once, and the sequences whose pages have changed."""
    moves: Moves = {}
    spare = blocks.pages - 1 - sum(len(generation.pages) for generation in running)
    ample = spare >= (1 - AMPLE) * blocks.pages
    for generation in changed:
        if is_contiguous(generation.pages) or not (ample or blocks.holders[generation.pages].max() == 1):
            continue
        if start := _window(blocks, generation.pages):
            _then(moves, _relocate(blocks, [generation], [start]))
        elif ample:  # no gap is large enough, so lay them all out anew, with the spare pages shared between them
            sizes = [len(other.pages) + spare // len(running) for other in running]
            _then(moves, _relocate(blocks, running, np.cumsum([1, *sizes[:-1]]).tolist()))
            return moves, running
    return moves, changed


def _then(moves: Moves, later: Moves) -> None:
    """Append `later` moves, which may read pages that the earlier `moves` write."""
    moves |= {place: moves.get(page, page) for place, page in later.items()}


def _window(blocks: BlockManager, pages: list[int]) -> int | None:
    """The first page of a free run that can hold `pages`: where they begin now, or else in the largest gap."""
    others = blocks.holders.copy()
    others[pages] -= 1
    if pages[0] + len(pages) <= blocks.pages and not others[pages[0] : pages[0] + len(pages)].any():
        return pages[0]
    taken = np.append(others.nonzero()[0], blocks.pages)
    largest = int(np.diff(taken).argmax())
    slack = int(taken[largest + 1] - taken[largest]) - 1 - len(pages)
    return None if slack < 0 else int(taken[largest]) + 1 + min(slack // 2, _MOST_HEADROOM)


def _relocate(blocks: BlockManager, sequences: Sequence[Generation], starts: Sequence[int]) -> Moves:
    """Move each sequence to its start. No other sequence may hold those pages, and cached ones are moved away."""
    copies: Moves = {}
    for generation, start in zip(sequences, starts, strict=True):
        blocks.holders[generation.pages] -= 1
        written = pages_for(
            generation.prefilled if generation.prefilled < generation.to_prefill else len(generation.tokens)
        )
        copies |= enumerate(generation.pages[:written], start)
        generation.pages = list(range(start, start + len(generation.pages)))
    # A page's hash goes with it, unless it stays in use where it is.
    renamed = {page: place for place, page in copies.items() if not blocks.holders[page]}
    for generation in sequences:
        blocks.hold(generation.pages)
    displaced = [
        page for generation in sequences for page in generation.pages if page in blocks.cached and page not in renamed
    ]
    vacant = blocks.last_used == 0
    vacant[list(renamed)] = True
    for page, place in zip(displaced, (vacant & (blocks.holders == 0)).nonzero()[0].tolist(), strict=False):
        copies[place], renamed[page] = page, place
    blocks.forget([page for page in displaced if page not in renamed])
    blocks.rename(list(renamed), list(renamed.values()))
    return {place: page for place, page in copies.items() if page != place}
