"""What each rank of test_ranks.py runs: the recipes in a folder, noting how it was really set up."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from draftsmith import Recipe, train_drafter
from draftsmith.distill.author import Author
from draftsmith.train import loop

folder, notes = Path(sys.argv[1]), {}
run, answer, batch = loop.Loop.run, Author.answer, loop.Loop._batch


def noting_run(self, deadline):
    weights = list(self.trainee.trained().values())
    notes["world"] = dist.get_world_size()
    notes["wrapper"] = type(self.model).__name__
    local = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in weights)
    notes["held"] = local / sum(each.numel() for each in weights)
    return run(self, deadline)


def noting_answer(self, row):
    if file.stem == "slow" and dist.get_rank() == 1 and not notes["answered"]:
        time.sleep(4)
    notes["answered"] += 1
    return answer(self, row)


def noting_batch(self, examples, seed=0):
    notes["idle"] += examples == [loop._NOTHING]
    return batch(self, examples, seed)


loop.Loop.run, Author.answer, loop.Loop._batch = noting_run, noting_answer, noting_batch
for file in sorted(folder.glob("*.yaml")):
    notes.update(answered=0, idle=0)
    if file.stem == "slow":  # sorts last
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    train_drafter(Recipe.load(file))
    file.with_suffix(f".{dist.get_rank()}.json").write_text(json.dumps(notes))
