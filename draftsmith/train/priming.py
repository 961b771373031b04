"""Fitting a new drafter to some of its training examples before the first step. The ranks divide those examples."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

import torch

from draftsmith.data.images.tokens import with_placeholders
from draftsmith.distill.store import Store
from draftsmith.distill.students import CUT
from draftsmith.heads.base import Drafter, Head
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.priming.gaps import bridge_gaps
from draftsmith.heads.priming.sample import Sample
from draftsmith.models.anatomy import mlp_output_projections
from draftsmith.progress import warn
from draftsmith.train.batches.corpus import Corpus, Examples
from draftsmith.train.batches.feed import Feed
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.trainee import Trainee
from draftsmith.train.validation import validate

_FEWEST_TOKENS, _TOKENS_PER_INPUT = 48_000, 8
# A freshly primed head must lead by this much acceptance. With a smaller lead, what the trained head knows beyond the
# first token matters more.
_CLEARLY = 0.05
_FEWEST_EXAMPLES = 16  # With fewer, a few long conversations could be the whole sample.


@torch.no_grad()
def prime(trainee: Trainee, examples: Examples, store: Store, ranks: Ranks) -> None:
    """Prime the drafter. Every rank calls this, and all of them end with the same weights."""
    head, recipe = trainee.drafter, trainee.recipe
    if isinstance(head, DraftModel) and recipe.options.student == CUT and recipe.options.prime:
        _prime_cut(trainee, head, examples, store, ranks)
    if not isinstance(head, Head) or not (inputs := _widest_fit(head)):
        return
    feed = Feed(examples, store, head, ranks, recipe.train.micro_batch_tokens, padded=False)
    rows = feed.rows(priming_examples(examples.lengths, inputs))
    # There is one token for each transition that the head is fitted to.
    pairs = (pair for row in rows for example in row.examples for pair in pairwise(example.tokens[1:-1]))
    tokens = [token for token, following in pairs if min(token, following) >= 0]
    counts = ranks.sum(torch.tensor(tokens, dtype=torch.long).bincount(minlength=head.vocab_size).to(head.device))
    if counts.any():
        head.prime(Sample(lambda: map(feed.batch, rows), counts, ranks.sum))
        _agree(trainee, ranks)


def _prime_cut(trainee: Trainee, student: DraftModel, examples: Examples, store: Store, ranks: Ranks) -> None:
    """Prime a student that was cut from the target. Under LoRA its layers are wrapped, and are left as they are."""
    if projections := mlp_output_projections(student.lm):
        feed = Feed(examples, store, student, ranks, trainee.recipe.train.micro_batch_tokens, padded=False)
        chosen = priming_examples(examples.lengths, projections[0].in_features, fewest=0)
        rows = [
            [with_placeholders(example.tokens) for example in row.examples] for row in feed.rows(chosen) if row.examples
        ]
        bridge_gaps(student.lm, trainee.target.lm, trainee.options["target_layers"], rows, ranks.sum)
        _agree(trainee, ranks)


def _agree(trainee: Trainee, ranks: Ranks) -> None:
    """Give every rank the weights of rank 0. All solved the same equations, but devices may round differently."""
    for weight in trainee.trained().values():
        ranks.spread(None, 0, into=weight)


def refit_if_behind(trainee: Trainee, corpus: Corpus, store: Store, ranks: Ranks) -> None:
    """Replace a warm-started head by a freshly primed one, if that is clearly better.

    A head that was made for another target can start behind a primed one, and a short run never catches up.
    """
    warm = trainee.drafter
    if not isinstance(warm, Head) or not _widest_fit(warm):
        return
    feed = Feed(corpus.validation, store, warm, ranks, trainee.recipe.train.micro_batch_tokens, padded=False)
    before = validate(trainee, feed, ranks, step=0)["acceptance"][0]
    trainee.drafter = type(warm)(trainee.target, warm.options, warm.vocabulary).to(warm.device, torch.float32)
    prime(trainee, corpus.training, store, ranks)
    if (fresh := validate(trainee, feed, ranks, step=0)["acceptance"][0]) > before + _CLEARLY:
        warn(
            f"{trainee.recipe.init_from} begins with an acceptance of {before:.2f} here, and a freshly primed head of "
            f"its shape with {fresh:.2f}, so training starts from that. Set drafter.prime=false to keep its weights."
        )
    else:
        trainee.drafter = warm


def priming_examples(lengths: Sequence[int], inputs: int, fewest: int = _FEWEST_TOKENS) -> range:
    """Return the indices of the first examples, as many as a fit with this number of inputs needs."""
    tokens = _tokens_for(inputs, fewest)
    within = sum(1 for _ in takewhile(lambda total: total <= tokens, accumulate(map(int, lengths))))
    return range(min(len(lengths), max(_FEWEST_EXAMPLES, within)))


def priming_tokens(drafter: Drafter) -> int:
    """Return how many tokens the drafter is primed on, if the data has that many."""
    inputs = _widest_fit(drafter) if isinstance(drafter, Head) else 0
    return inputs and _tokens_for(inputs, _FEWEST_TOKENS)


def priming_bytes(drafter: Drafter, row_tokens: int) -> int:
    """Estimate priming's peak memory on each rank, not counting the weights and one row's features."""
    if not isinstance(drafter, Head) or not (inputs := _widest_fit(drafter)):
        return 0
    width = drafter.width
    return 4 * (inputs * (inputs + 2 * width) + 12 * width**2)


def _tokens_for(inputs: int, fewest: int) -> int:
    return max(fewest, _TOKENS_PER_INPUT * inputs)


def _widest_fit(head: Head) -> int:
    return head.widest_fit if head.options.prime else 0
