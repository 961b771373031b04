"""Fitting a new head to some of its training examples, before the first step. The ranks share those examples."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import torch

from draftsmith.distill.store import Store
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.priming.sample import Sample
from draftsmith.train.corpus import Examples
from draftsmith.train.feed import Feed
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee

_FEWEST_TOKENS, _TOKENS_PER_INPUT = 48_000, 8
_FEWEST_EXAMPLES = 16  # or a few long conversations would be the whole sample


@torch.no_grad()
def prime(trainee: Trainee, examples: Examples, store: Store, ranks: Ranks) -> None:
    """Every rank calls it, and all end with the same weights."""
    head, recipe = trainee.drafter, trainee.recipe
    if not isinstance(head, Head) or not (inputs := _widest_fit(head)) or recipe.init_from:
        return
    feed = Feed(examples, store, head, ranks, recipe.train.micro_batch_tokens, padded=False)
    rows = feed.rows(priming_examples(examples.lengths, inputs))
    tokens = [token for row in rows for example in row.examples for token in example.tokens[1:-2]]  # as in `Rows.of`
    counts = ranks.sum(torch.tensor(tokens, dtype=torch.long).bincount(minlength=head.vocab_size).to(head.device))
    if counts.any():
        head.prime(Sample(lambda: map(feed.batch, rows), counts, ranks.sum))
        for weight in trainee.trained().values():  # all solved the same sums, but two devices need not round alike
            ranks.spread(None, 0, into=weight)


def priming_examples(lengths: Sequence[int], inputs: int) -> range:
    """The first ones, enough for a fit with this many inputs."""
    tokens = max(_FEWEST_TOKENS, _TOKENS_PER_INPUT * inputs)
    within = sum(1 for _ in takewhile(lambda total: total <= tokens, accumulate(map(int, lengths))))
    return range(min(len(lengths), max(_FEWEST_EXAMPLES, within)))


def priming_bytes(drafter: Drafter, row_tokens: int) -> int:
    """About the peak on each rank, beside the weights and one row's features."""
    if not isinstance(drafter, Head) or not (inputs := _widest_fit(drafter)):
        return 0
    width = drafter.width
    return 4 * (inputs * (inputs + 2 * width) + 12 * width**2)


def _widest_fit(head: Head) -> int:
    return head.widest_fit if head.options.prime else 0
