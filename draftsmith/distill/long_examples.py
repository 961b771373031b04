"""Long examples, made by joining short conversations as the turns of one.

A head that has seen only short examples copies from unrelated earlier turns, and does not know the target's hidden
states at distant positions. Joining costs one pass of the target, where new answers in a long context would cost a
pass for each token. The answers remain a fair lesson, because the head learns the target's distribution at each token.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle

import numpy as np

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import shared_length

Arrays = tuple[np.ndarray, np.ndarray]  # an example's tokens and its mask

_LENGTHS = 1, 1 / 2, 1 / 2  # These shares of the context take turns.
_LONG = 1 / 4  # An example of more than this share of the context is long already.
_MOST_CONTEXTS = 256


def to_join(lengths: np.ndarray, context: int, share: float) -> np.ndarray:
    """Return the indices of the examples to join. They are the last short ones, since priming takes the first."""
    is_long = lengths > context * _LONG
    wanted = min(share * lengths.sum(), _MOST_CONTEXTS * context) - lengths[is_long].sum()
    if wanted <= 0:
        return np.arange(0)
    short = np.flatnonzero(~is_long)[::-1]
    return short[: 1 + np.searchsorted(lengths[short].cumsum(), max(wanted, context))]


def joined(examples: Iterable[Arrays], chat: ChatFormat, eos_ids: frozenset[int], context: int) -> Iterator[Arrays]:
    """Join the examples in their order, into ones of at most `context` tokens."""
    opening, between = chat.user_opening(), np.array(chat.between_turns(), np.int32)
    lengths, parts, size = cycle(_LENGTHS), list[Arrays](), 0
    wanted = next(lengths) * context
    for tokens, mask in examples:
        if parts:  # The conversation's own opening gives way to what follows an answer.
            start = shared_length(opening, tokens[: int(mask.argmax())].tolist())
            joint = between[bool(len(between)) and parts[-1][0][-1] in eos_ids and between[0] in eos_ids :]
            tokens, mask = np.concatenate([joint, tokens[start:]]), np.pad(mask[start:], (len(joint), 0))
        parts.append((tokens, mask))
        if (size := size + len(tokens)) >= wanted:
            yield _as_one(parts, context)
            parts, size, wanted = [], 0, next(lengths) * context
    if len(parts) > 1:
        yield _as_one(parts, context)


def _as_one(parts: list[Arrays], context: int) -> Arrays:
    tokens, mask = (np.concatenate(column)[:context] for column in zip(*parts, strict=True))
    end = len(mask) - int(mask[::-1].argmax())
    return tokens[:end], mask[:end]
