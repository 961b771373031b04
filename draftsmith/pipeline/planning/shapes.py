"""A run's models on the meta device: every shape, and no weight."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from draftsmith.distill.float8 import SCALE_BYTES
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import HEADS
from draftsmith.heads.base import Drafter
from draftsmith.models.loading.in_memory import LoadedModel
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM
from draftsmith.options.loading import Loading
from draftsmith.pipeline.teachers import load_for
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

PROMPT_TOKENS = 512  # room for a self-written prompt in its template


@dataclass(frozen=True)
class Shapes:
    recipe: Recipe
    loading: Loading
    opens_start: bool = True  # or else a head named in `init_from` is not fetched, and a new one stands for it
    loaded_model: LoadedModel | None = None
    _trainees: dict[str, Trainee] = field(default_factory=dict)

    @cached_property
    def target(self) -> Target:
        return load_for(self.recipe, self.loading.shapes_only(), self.loaded_model)

    def trainee(self, recipe: Recipe) -> Trainee:
        """`recipe` may have other sizes than the run's own."""
        recipe = self.from_scratch(recipe)
        if (key := json.dumps([recipe.drafter, recipe.train.vocab_share])) not in self._trainees:
            target = self.target
            with torch.device("meta"):
                self._trainees[key] = Trainee(recipe, target)
        return self._trainees[key]

    def from_scratch(self, recipe: Recipe) -> Recipe:
        """The recipe of a new drafter that has the shape of the one in `init_from`."""
        if not recipe.init_from:
            return recipe
        if recipe.method in HEADS:
            options = self._start_options | recipe.drafter
        else:
            options = recipe.drafter | {"student": recipe.init_from, "layers": None, "intermediate_size": None}
        whole = recipe.train.model_copy(update={"vocab_share": 1.0})
        return recipe.model_copy(update={"init_from": None, "drafter": options, "train": whole})

    @cached_property
    def _start_options(self) -> dict[str, Any]:
        if not (self.opens_start and self.recipe.init_from):
            return {}
        start = DrafterFolder.open(self.recipe.init_from, self.loading.trust_remote_code)
        return start.options if start.method == self.recipe.method else {}


def depths(drafter: Drafter) -> int:
    """The tokens that a draft guesses in training."""
    return drafter.max_depth or getattr(getattr(drafter, "options", None), "unroll", 1)


def positions(drafter: Drafter) -> int:
    """How many times a draft passes through each of its layers: once for each slot of a block, or each step."""
    return drafter.block_size or (1 if drafter.max_depth else depths(drafter))


def uses(drafter: Drafter, name: str) -> float:
    """How often the module or the weight `name` is applied, for each token of an answer."""
    fuses_taps = drafter.taps and name.startswith(("fc", "input_norm"))
    return 1 if fuses_taps else positions(drafter) * drafter.anchor_share


def feature_bytes(trainee: Trainee) -> int:
    """The bytes of one token's hidden states: the last one, and one for each tap."""
    lm = trainee.target.lm
    return lm.width * (1 + len(trainee.drafter.taps)) * lm.dtype.itemsize


def cached_feature_bytes(recipe: Recipe, trainee: Trainee) -> int:
    """The bytes that one token's hidden states take in the cache."""
    if recipe.data.feature_dtype == "float8":
        return (trainee.target.lm.width + SCALE_BYTES) * (1 + len(trainee.drafter.taps))
    return feature_bytes(trainee)


def longest_example(recipe: Recipe, lm: CausalLM) -> int:
    return min(recipe.data.max_length, lm.context_length or recipe.data.max_length)


def usual_context(recipe: Recipe, lm: CausalLM) -> int:
    """The usual length of a sequence while it is answered: a guess at its prompt, and half the longest answer."""
    longest = longest_example(recipe, lm)
    prompt = longest // 4 if recipe.data.sources else PROMPT_TOKENS // 2
    return max(1, min(longest, prompt + recipe.data.max_new_tokens // 2))
