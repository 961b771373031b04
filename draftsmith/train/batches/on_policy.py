"""Sequences that the student writes itself, for the target to correct (DistillSpec, arXiv 2310.08461)."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from draftsmith.data.rows import Example
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request, fits
from draftsmith.models.loading.identity import digest
from draftsmith.options.decoding import Sampling
from draftsmith.train.trainee import Trainee


def with_student_answers(trainee: Trainee, examples: Sequence[Example], step: int) -> list[Example]:
    """End a share of the examples with the student's answer to one of their turns.

    The answer is sampled at temperature 1, and is no longer than the answer that it replaces.
    """
    recipe, target = trainee.recipe, trainee.target
    # The student's weights change at every step, and a few answers would not repay capturing a graph.
    eager = target.loading.model_copy(update={"execution": "eager"})
    student = replace(target, lm=trainee.language_models()[0], loading=eager)
    requests = {}
    for index, example in enumerate(examples):
        seed = int(digest(recipe.seed, step, example.tokens), 16)
        draws, answers = random.Random(seed), _answers(example)
        if answers and draws.random() < recipe.train.on_policy:
            answer = draws.choice(answers)
            if fits(prompt := example.tokens[: answer.start], student):
                requests[index] = Request(prompt, Sampling(max_new_tokens=len(answer), temperature=1.0, seed=seed))

    rewritten = list(examples)
    generations = Engine(student, slots=min(len(requests), recipe.data.batch_size)).run(list(requests.values()))
    for index, generation in zip(requests, generations, strict=True):
        # A student with more padding than the target may draw an id that the target cannot read.
        tokens = tuple(token if token < target.lm.vocab_size else 0 for token in generation.tokens)
        rewritten[index] = Example(tokens, tuple(at >= len(generation.request.prompt) for at in range(len(tokens))))
    return rewritten


def _answers(example: Example) -> list[range]:
    runs = [list(run) for answer, run in groupby(range(1, len(example.mask)), example.mask.__getitem__) if answer]
    return [range(run[0], run[-1] + 1) for run in runs]
