"""Scoring a drafter on the validation answers, which are divided among the ranks."""

import torch

from draftsmith.train.batches.feed import Feed
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.objective import FIGURES
from draftsmith.train.trainee import Trainee


def validate(trainee: Trainee, feed: Feed, ranks: Ranks, step: int) -> dict[str, list[float]]:
    """Return the mean of each of the `FIGURES` at each depth."""
    parts = []
    for row in feed.rows(range(len(feed.packer.lengths))):
        ranks.watchdog.progress(slow=True)
        batch = feed.batch(row)
        with torch.no_grad(), trainee.autocast():
            parts.append(trainee(batch, step, validating=True))
    ranks.reshard(trainee)
    sums = ranks.sum(torch.stack(parts).sum(dim=0))
    return dict(zip(FIGURES, (sums[:, 1:] / sums[:, :1].clamp_min(1)).T.tolist(), strict=True))
