"""Whether Muon learns as well with the iterations that GPUs use as with the exact form that CPUs use.

    python -m benchmarks.newton_schulz runs/eagle3

It trains again on a run's corpus, on the CPU. For each seed both forms start from the same weights and see the same
batches, so the difference between seeds shows how much of that between the forms is chance.
"""

import argparse
import copy
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.tables import print_table
from draftsmith import Recipe
from draftsmith.distill.store import Store
from draftsmith.models.loading import load_target
from draftsmith.train import orthogonal
from draftsmith.train.corpus import Corpus
from draftsmith.train.loop import Loop
from draftsmith.train.metrics import METRICS
from draftsmith.train.priming import prime
from draftsmith.train.ranks import Ranks
from draftsmith.train.trainee import Trainee


class _AsOnAGpu(TorchFunctionMode):
    """A bfloat16 product is summed in float32 and then rounded. Most CPUs' own is twenty times slower."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("matmul", "addmm"):
            return function(*args, **kwargs or {})
        return function(*(each.float() for each in args), **kwargs or {}).bfloat16()


def iterated(matrix: Tensor) -> Tensor:
    with _AsOnAGpu():
        return orthogonal.newton_schulz(matrix)


FORMS = {"exact": orthogonal.exact, "Newton-Schulz": iterated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    keys = {"train.steps": given.steps, "train.optimizer": "muon", "loading.device": "cpu"}
    recipe, corpus, rows = Recipe.load(given.run / "recipe.yaml", keys), Corpus(given.run / "corpus"), []
    target = load_target(recipe.target, recipe.loading)
    store, counts = Store(target, recipe.data.cache_dir), corpus.training.token_counts(target.lm.vocab_size)

    for seed in range(given.seeds):
        trainee = Trainee(recipe.model_copy(update={"seed": seed}), target, counts)
        prime(trainee, corpus.training, store, Ranks())
        start = copy.deepcopy(trainee.state_dict())
        for name, form in FORMS.items():
            trainee.load_state_dict(start)
            with tempfile.TemporaryDirectory() as folder, patch.object(orthogonal, "exact", form):
                Loop(trainee, corpus, store, Ranks(), Path(folder)).run()
                last = json.loads(Path(folder, METRICS).read_text().splitlines()[-1])
            rows.append([str(seed), name, *(f"{last[f'validation/{key}_1']:.3f}" for key in ("loss", "acceptance"))])
    print_table(["seed", "form", "validation loss", "acceptance"], rows)


if __name__ == "__main__":
    main()
