"""Sequences that the student writes itself, for the target to correct (DistillSpec, arXiv 2310.08461)."""

import random
from collections.abc import Sequence
from dataclasses import replace

from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request, fits
from draftsmith.decode.settings import Sampling
from draftsmith.models.identity import digest
from draftsmith.train.trainee import Trainee


def with_student_answers(trainee: Trainee, examples: Sequence[Example], step: int) -> list[Example]:
    """Replace a share of the answers by the student's, sampled at temperature 1 and no longer than the old ones."""
    recipe, target = trainee.recipe, trainee.target
    # Its weights change at every step, and a few answers would not repay a capture.
    eager = target.loading.model_copy(update={"execution": "eager"})
    student = replace(target, lm=trainee.language_models()[0], loading=eager)
    requests = {}
    for index, example in enumerate(examples):
        if not any(example.mask[1:]):
            continue
        prompt = example.tokens[: example.mask.index(True, 1)]
        seed = int(digest(recipe.seed, step, prompt), 16)
        if random.Random(seed).random() < recipe.train.on_policy and fits(prompt, student):
            sampling = Sampling(max_new_tokens=len(example.tokens) - len(prompt), temperature=1.0, seed=seed)
            requests[index] = Request(prompt, sampling)

    rewritten = list(examples)
    generations = Engine(student, slots=min(len(requests), recipe.data.batch_size)).run(list(requests.values()))
    for index, generation in zip(requests, generations, strict=True):
        # A student with more padding than the target may draw an id that the target cannot read.
        tokens = tuple(token if token < target.lm.vocab_size else 0 for token in generation.tokens)
        rewritten[index] = Example(tokens, tuple(at >= len(generation.request.prompt) for at in range(len(tokens))))
    return rewritten
