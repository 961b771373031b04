"""`--method auto`: each candidate trains briefly on the same answers, and the best predicted speedup wins."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from draftsmith.data.rows import Example
from draftsmith.decode.sequence import Request
from draftsmith.decode.stats import Stats
from draftsmith.distill.store import Store
from draftsmith.distill.students import CUT, FRESH
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.cost_model import CostModel
from draftsmith.evaluate.costs import step_costs
from draftsmith.evaluate.figures import counts
from draftsmith.evaluate.replay import TOKENS_AT_ONCE, Recording, Replayer, chain_length, greedy_chain
from draftsmith.files import PARTIAL, remove
from draftsmith.formats.support import HELD_METHODS, NATIVE_MTP
from draftsmith.heads import HEADS
from draftsmith.heads.native_mtp import require_mtp
from draftsmith.models.loading import Target
from draftsmith.models.surgery import check_derivable
from draftsmith.options.decoding import Sampling
from draftsmith.pipeline.fitting import fit
from draftsmith.pipeline.folder import RunFolder
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.planning.plan import check_serving
from draftsmith.progress import log
from draftsmith.train.corpus import Corpus
from draftsmith.train.order import packed
from draftsmith.train.ranks import Ranks
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_SHARE = 0.25  # of the minutes, or else of the training, that choosing may take
_LIKELIEST_FIRST = "native-mtp", "eagle3", "dspark", "dflash2", "eagle", "dflash", "draft-model"
_VALIDATION_PROMPTS = 24
_MARGIN = 1.25  # by which a trial may take longer than the longest before it


@dataclass(frozen=True)
class Standing:
    """After a brief training. The speedup is that of the best chain on this machine, by the cost model."""

    method: str
    steps: int
    mean_accepted_length: float
    num_speculative_tokens: int
    predicted_speedup: float


def candidates(recipe: Recipe, target: Target | None, check: Callable[[Recipe], None] | None = None) -> list[Recipe]:
    """One that is named must be possible. Otherwise those are left out that the engine or the recipe rules out."""
    recipe = recipe.with_unset({"data.validation_prompts": _VALIDATION_PROMPTS})  # on which they are told apart
    engine = recipe.engine or "vllm"
    served = [name for name in _LIKELIEST_FIRST if name in HELD_METHODS[engine]]
    possible, reasons = [], []
    for name in recipe.named_methods or served:
        try:
            candidate = recipe.with_keys({"method": name})
            check_serving(candidate if recipe.named_methods else candidate.with_keys({"engine": engine}), target)
            if target and name == NATIVE_MTP:
                require_mtp(target)
            if check:
                check(candidate)
            if name not in HEADS and candidate.options.student in (CUT, FRESH):
                check_derivable(target, candidate.loading, cut=candidate.options.student == CUT)
            possible.append(candidate)
        except DraftsmithError as reason:
            if recipe.named_methods:
                raise
            reasons.append(reason)
    if not possible:
        raise reasons[-1]
    return possible


def compare(
    recipes: Sequence[Recipe],
    store: Store,
    folder: RunFolder,
    ranks: Ranks,
    budget: TimeBudget | None,
    leading: Callable[[Callable[[], Any]], Any],
) -> list[dict[str, Any]]:
    """The standings, best first. Under a budget, those that there is no time to try are left out."""
    corpus, scratch, standings = Corpus(folder.corpus), folder.path / f"{PARTIAL}trial", list[Standing]()
    allowance = ranks.on_main(lambda: _allowance(recipes[0], budget) if budget else None)
    began, longest, verify = time.monotonic(), 0.0, list[float]()
    for recipe in recipes:
        if standings and allowance and ranks.from_main(time.monotonic() + _MARGIN * longest > began + allowance):
            log(f"There is no time to try {', '.join(each.method for each in recipes[len(standings) :])}.")
            break
        log(f"Trying {recipe.method}.")
        # Half of a trial's time is left for priming and measuring.
        started, seconds = time.monotonic(), allowance and allowance / len(recipes) / 2
        ranks.on_main(scratch.mkdir)
        brief = _brief(recipe, len(recipes), timed=bool(budget))
        trained, steps = fit(brief, store, corpus, scratch, ranks, partial(_from_now, seconds))
        standings.append(leading(partial(_standing, trained, steps, corpus, store, verify)))
        ranks.on_main(lambda: remove(scratch))
        longest = max(longest, time.monotonic() - started)
    return [asdict(each) for each in sorted(standings, key=lambda each: -each.predicted_speedup)]


def _allowance(recipe: Recipe, budget: TimeBudget) -> float:
    """In seconds. The winner trains for at least as long."""
    return max(1e-3, min(_SHARE * 60 * (recipe.minutes or 0), (budget.training_ends - time.monotonic()) / 2))


def _from_now(seconds: float | None) -> float | None:
    return seconds and time.monotonic() + seconds


def _brief(recipe: Recipe, count: int, timed: bool) -> Recipe:
    train, share = recipe.train, _SHARE / (1 - _SHARE) / count
    keys: dict[str, Any] = {"train.trackers": [], "train.warmup_steps": round(train.warmup_steps / count)}
    if train.steps is not None:
        keys["train.steps"] = round(train.steps * share)
    return recipe.with_keys(keys if timed else keys | {"train.epochs": train.epochs * share})


def _standing(
    trained: Callable[[], Trainee], steps: int, corpus: Corpus, store: Store, verify: list[float]
) -> Standing:
    """`verify` holds the target's costs. They are timed once, so that their noise favours no method."""
    trainee, target = trained(), store.target
    drafter = trainee.drafter.to(target.lm.dtype).requires_grad_(False)
    drafter.tune("fp16")
    length, total, tokens = chain_length(drafter), Stats(), []
    replayer = Replayer(target, drafter, greedy_chain(length), _VALIDATION_PROMPTS)
    for examples in packed(corpus.validation, lambda example: len(example.tokens), TOKENS_AT_ONCE):
        recordings = [_first_answer(example, store, drafter.taps) for example in examples]
        total, tokens = sum((each.stats for each in replayer.replay(recordings)), total), recordings[0].tokens
    costs, found = step_costs(target, drafter, tokens, 1), counts(total)
    verify += costs["verify"][len(verify) :]
    model = CostModel.of(found | {"length": length, "longest": drafter.max_depth}, costs | {"verify": verify})
    best = model.best_length()
    return Standing(trainee.recipe.method, steps, total.mean_accepted_length, best, 1 / model.time_per_token(best))


def _first_answer(example: Example, store: Store, taps: tuple[int, ...]) -> Recording:
    start = example.mask.index(True)
    end = (*example.mask, False).index(False, start)
    request = Request(example.tokens[:start], Sampling(max_new_tokens=end - start))
    return Recording(request, list(example.tokens[:end]), taps, store.features([example], taps)[: end - 1])
