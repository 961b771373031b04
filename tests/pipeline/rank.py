"""What a rank of test_ranks.py runs, noting how it was really set up, or failing as it is told to."""

import json
import os
import signal
import sys
import time
from collections import Counter
from datetime import timedelta
from itertools import count
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.gpu.sizes import SIZES
from draftsmith import train_drafter
from draftsmith.cli import main
from draftsmith.decode.engine import Engine
from draftsmith.distill.store import Store
from draftsmith.doctor import sizes
from draftsmith.pipeline.run import phases as run
from draftsmith.pipeline.run.writing import CorpusWriter
from draftsmith.train import optimizer
from draftsmith.train.distributed.ranks import Ranks

LIMIT_SECONDS = 2
FATAL_STEP = 5


def start(rank, size, port, log, job, *arguments):
    """With the variables that a launcher sets."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({key: str(value) for key, value in (place | address).items()})
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    job(*arguments)


def watch(owner, name, after):
    """Call `after(result, *arguments)` whenever that function has returned."""
    function = getattr(owner, name)

    def watched(*arguments, **keywords):
        result = function(*arguments, **keywords)
        after(result, *arguments)
        return result

    patch.object(owner, name, watched).start()


def held(weights):
    weights = list(weights)
    local = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in weights)
    return local / sum(each.numel() for each in weights)


def train(recipes, folder):
    notes, counts = {}, Counter()

    def note_layout(model, ranks, trainee):
        lm = trainee.target.lm
        notes["wrapper"], notes["drafter"] = type(model).__name__, held(trainee.trained().values())
        notes["target"] = held(each for each in lm.layers.parameters() if each.ndim == 2)
        notes["replica"], notes["requests"] = ranks.replica, counts["added"]
        notes["pools"] = len(getattr(lm, "_shares", ()))

    def note_row(_, store, examples, *rest):
        counts["idle"] += not any(any(each.mask) for each in examples)

    watch(Ranks, "prepare", note_layout)
    watch(Store, "features", note_row)
    watch(Engine, "add", lambda *_: counts.update(["added"]))
    watch(run, "survey_data", lambda *_: counts.update(["surveys"]))
    watch(optimizer, "orthogonalised", lambda *_: counts.update(["orthogonalised"]))
    for name, recipe in recipes.items():
        counts.clear()
        notes["returned"] = train_drafter(recipe) is not None
        figures = {key: counts[key] for key in ("idle", "surveys", "orthogonalised")}
        (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(notes | figures))


def fail(recipe_file, failure):
    """Rank 0, which also hosts the store, writes for longer than every limit. Later it fails in a training step."""
    os.environ["DRAFTSMITH_RANK_TIMEOUT"] = str(LIMIT_SECONDS)
    write, steps, failing = CorpusWriter.write, count(1), os.environ["RANK"] == "0"

    def write_slowly(self):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=LIMIT_SECONDS))
        time.sleep(1.5 * LIMIT_SECONDS * failing)
        write(self)
        dist.distributed_c10d._set_pg_timeout(timedelta(hours=1))

    def stumble(*_):
        if failing and next(steps) == FATAL_STEP:
            if failure == "stuck":
                time.sleep(3600)
            os.kill(os.getpid(), {"stopped": signal.SIGSTOP, "killed": signal.SIGKILL}[failure])

    CorpusWriter.write = write_slowly
    watch(optimizer.Optimizer, "step", stumble)
    sys.argv = ["draftsmith", "train", str(recipe_file)]
    main()


def doctor(folder, fault):
    """What it prints goes to a file for each rank."""
    sizes.ELSEWHERE, second = SIZES["tiny"], os.environ["RANK"] == "1"
    if fault == "no such interface":
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    elif fault and second:
        watch(Ranks, "sum", lambda total, *_: total[-1].zero_())
    sys.argv = ["draftsmith", "doctor", "--json"]
    with (folder / f"{os.environ['RANK']}.json").open("w") as sys.stdout:
        main()
