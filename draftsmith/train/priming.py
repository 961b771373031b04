"""Fitting a new head to some of its training examples, before the first step."""

import torch

from draftsmith.distill.store import Store
from draftsmith.heads.base import Batch, Head
from draftsmith.heads.priming import Sample
from draftsmith.models.model import Features
from draftsmith.train.corpus import Examples
from draftsmith.train.order import packed
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee

_PRIMING_TOKENS = 48_000


@torch.no_grad()
def prime(trainee: Trainee, examples: Examples, store: Store, ranks: Ranks) -> None:
    head, recipe = trainee.drafter, trainee.recipe
    if isinstance(head, Head) and head.options.prime and not recipe.init_from:
        some = next(packed(examples, lambda example: len(example.tokens), _PRIMING_TOKENS))
        groups = packed(some, lambda example: len(example.tokens), recipe.train.micro_batch_tokens)
        batch = Batch.pack(some, Features.join([store.features(group, head.taps) for group in groups]))
        if len(Sample.of(batch).rows):
            head.prime(batch)
