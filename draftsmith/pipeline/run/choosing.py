"""`--method auto`: each candidate trains briefly on the same answers, and the best predicted speedup wins."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from draftsmith.data.rows import Example
from draftsmith.decode.sequence import Request
from draftsmith.distill.store import Store
from draftsmith.distill.students import CUT, FRESH, StudentOptions
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.headline import chain_counts
from draftsmith.evaluate.paired import Counts, counts_of, paired
from draftsmith.evaluate.prediction.cost_model import LONGEST, CostModel
from draftsmith.evaluate.prediction.costs import step_costs
from draftsmith.evaluate.prediction.deployment import USUAL_GPU, Serving, under_its_rule, usual_hardware
from draftsmith.evaluate.prediction.engine_costs import DrafterShape, costs_for
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.evaluate.replay import TOKENS_AT_ONCE, Recording, Replayer, chain_length, greedy_chain
from draftsmith.files import PARTIAL, remove
from draftsmith.formats import FORMATS, USUAL_ENGINE
from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads import DRAFT_MODEL, HEADS, METHODS
from draftsmith.models.loading.target import Target
from draftsmith.models.surgery import check_derivable
from draftsmith.options.decoding import Sampling
from draftsmith.pipeline.planning.budget import TimeBudget
from draftsmith.pipeline.planning.plan import check_serving
from draftsmith.pipeline.run.fitting import fit
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.progress import log
from draftsmith.train.batches.corpus import Corpus
from draftsmith.train.batches.order import packed
from draftsmith.train.distributed.ranks import Ranks
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_SHARE = 0.25  # of the minutes, or else of the training, that choosing may take
_VALIDATION_PROMPTS = 24
_COMMON_LENGTH = 4
_MARGIN = 1.25  # by which a trial may take longer than the longest before it


@dataclass(frozen=True)
class Standing:
    """A method's result after a brief training. The speedup is that of the best chain, by the cost model."""

    method: str
    steps: int
    mean_accepted_length: float
    num_speculative_tokens: int
    predicted_speedup: float
    basis: str  # the costs that it rests on
    sibling: str | None  # the existing model that was tried
    counts: Counts  # of the validation answers, as a chain that every method can draft


def sibling_of(recipe: Recipe) -> str | None:
    student = recipe.drafter.get("student")
    return None if student in (CUT, FRESH) else student


def with_method(recipe: Recipe, method: str) -> Recipe:
    """Where a comparison names a sibling, the options that only a draft model has are not held against the heads."""
    keys: dict[str, Any] = {"method": method}
    if (
        recipe.compares
        and sibling_of(recipe)
        and method in HEADS
        and DRAFT_MODEL in (recipe.named_methods or [DRAFT_MODEL])
    ):
        own = StudentOptions.model_fields.keys() - HEADS[method].Options.model_fields.keys()
        keys["drafter"] = {key: value for key, value in recipe.drafter.items() if key not in own}
    return Recipe.parse(recipe.model_dump(exclude_unset=True) | keys, "recipe")


def auto_order() -> list[str]:
    """Return the methods that `auto` may try, with the likeliest to win first."""
    ranks = {name: method.auto_rank for name, method in METHODS.items() if method.auto_rank}
    return sorted(ranks, key=ranks.__getitem__)


def candidates(recipe: Recipe, target: Target | None, check: Callable[[Recipe], None] | None = None) -> list[Recipe]:
    """Return a recipe for each method to try. A named method must be possible, while `auto` skips the others."""
    recipe = recipe.with_unset({"data.validation_prompts": _VALIDATION_PROMPTS})  # on which they are told apart
    engine = recipe.engine or USUAL_ENGINE
    served = [name for name in auto_order() if name in FORMATS[recipe.first_engine or engine].methods]
    possible, reasons = [], []
    for name in recipe.named_methods or served:
        try:
            candidate = with_method(recipe, name)
            check_serving(candidate if recipe.named_methods else candidate.with_keys({"engine": engine}), target)
            if target:
                METHODS[name].check_target(target)
            if check:
                check(candidate)
            if name not in HEADS and candidate.options.student in (CUT, FRESH):
                check_derivable(target, candidate.loading, cut=candidate.options.student == CUT)
            if target and name == DRAFT_MODEL and (sibling := sibling_of(candidate)):
                DrafterFolder(sibling).load(target, target.lm.dtype)  # so that a wrong one is refused before any work
            possible.append(candidate)
        except DraftsmithError as reason:
            if recipe.named_methods or (name == DRAFT_MODEL and sibling_of(recipe)):
                raise
            reasons.append(reason)
    if not possible:
        raise reasons[-1]
    return possible


def stand_in(rivals: Sequence[Recipe]) -> Recipe:
    """Until a method wins, the data is written for one that taps inner layers, since its features serve them all."""
    return next((rival for rival in rivals if hasattr(rival.options, "taps")), rivals[0])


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
    recipes = sorted(recipes, key=lambda recipe: not sibling_of(recipe))  # It needs no training, so it goes first.
    for recipe in recipes:
        if standings and allowance and ranks.from_main(time.monotonic() + _MARGIN * longest > began + allowance):
            log(f"There is no time to try {', '.join(untried.method for untried in recipes[len(standings) :])}.")
            break
        log(f"Trying {sibling_of(recipe) or recipe.method}.")
        # Half of a trial's time is left for priming and measuring.
        started, seconds = time.monotonic(), allowance and allowance / len(recipes) / 2
        ranks.on_main(scratch.mkdir)
        brief = _brief(recipe, len(recipes), timed=bool(budget))
        trained, steps = fit(brief, store, corpus, scratch, ranks, partial(_from_now, seconds))
        standings.append(leading(partial(_standing, trained, steps, corpus, store, verify)))
        ranks.on_main(lambda: remove(scratch))
        longest = max(longest, time.monotonic() - started)
    winner, *others = sorted(standings, key=lambda standing: -standing.predicted_speedup)
    stored = [{key: value for key, value in asdict(found).items() if key != "counts"} for found in (winner, *others)]
    for content, standing in zip(stored[1:], others, strict=True):
        content["against_winner"] = paired(winner.counts, standing.counts)
    return stored


def _allowance(recipe: Recipe, budget: TimeBudget) -> float:
    """Return the seconds that choosing may take. The winner trains for at least as long."""
    return max(1e-3, min(_SHARE * 60 * (recipe.minutes or 0), (budget.training_ends - time.monotonic()) / 2))


def _from_now(seconds: float | None) -> float | None:
    return seconds and time.monotonic() + seconds


def _brief(recipe: Recipe, count: int, timed: bool) -> Recipe:
    train, share = recipe.train, _SHARE / (1 - _SHARE) / count
    keys: dict[str, Any] = {"train.trackers": [], "train.warmup_steps": round(train.warmup_steps / count)}
    if sibling_of(recipe):  # it is tried as it is
        keys["train.steps"] = 0
    elif train.steps is not None:
        keys["train.steps"] = round(train.steps * share)
    return recipe.with_keys(keys if timed else keys | {"train.epochs": train.epochs * share})


def _standing(
    trained: Callable[[], Trainee], steps: int, corpus: Corpus, store: Store, verify: list[float]
) -> Standing:
    """`verify` holds the target's costs. They are timed once, so that their noise favours no method."""
    trainee, target = trained(), store.target
    drafter = trainee.drafter.to(target.lm.dtype).requires_grad_(False)
    recipe, engine = trainee.recipe, trainee.recipe.first_engine or USUAL_ENGINE
    shape = DrafterShape.of(recipe.method, roofline := Roofline.of_loaded(drafter, target.lm))
    drafter.tune("fp16")
    length, answers, tokens = chain_length(drafter), [], []
    drafts: dict[Any, Any] = {}
    common, shorter = [], Replayer(target, drafter, greedy_chain(min(length, _COMMON_LENGTH)), _VALIDATION_PROMPTS)
    replayer = Replayer(target, drafter, greedy_chain(length), _VALIDATION_PROMPTS)
    for examples in packed(corpus.validation, lambda example: len(example.tokens), TOKENS_AT_ONCE):
        recordings = [_first_answer(example, store, drafter.taps) for example in examples]
        answers += replayer.replay(recordings)
        common += shorter.replay(recordings) if length > _COMMON_LENGTH else answers[-len(recordings) :]
        drafts, tokens = drafts | replayer.drafts, recordings[0].tokens
    chain = chain_counts(answers, drafts, length, drafter.max_depth)
    if store.teacher.is_remote:
        machine = Machine.parse(usual_hardware(None, target.lm.device, 1) or USUAL_GPU).holding(roofline.target)
        own, basis = roofline.costs(machine, 1, len(tokens), max(LONGEST, length)), f"the roofline of {machine.name}"
    else:
        own, basis = step_costs(target, drafter, tokens, 1), "costs timed in Draftsmith's decoder, not in the engine"
        verify += own["verify"][len(verify) :]
        own |= {"verify": verify}
    costs, basis = costs_for(Serving(engine).costs(target.identity.fingerprint), shape, 1, own) or (own, basis)
    best = (model := under_its_rule(engine, CostModel.of(chain, costs), chain)).best_length()
    speedup = 1 / model.time_per_token(best)
    return Standing(
        recipe.method, steps, chain["mean_accepted_length"], best, speedup, basis, sibling_of(recipe), counts_of(common)
    )


def _first_answer(example: Example, store: Store, taps: tuple[int, ...]) -> Recording:
    start = example.mask.index(True)
    end = (*example.mask, False).index(False, start)
    request = Request(example.tokens[:start], Sampling(max_new_tokens=end - start))
    return Recording(request, list(example.tokens[:end]), taps, store.features([example], taps)[: end - 1])
