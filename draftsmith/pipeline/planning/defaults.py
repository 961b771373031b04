"""The defaults that follow the hardware and the budget. The schema's own suit a small target on one CPU."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from draftsmith.data.contents import estimate_records
from draftsmith.data.records.traffic import SAMPLED_ROWS, UNLOGGED, Traffic
from draftsmith.data.rows import images_in
from draftsmith.data.source import Reader
from draftsmith.errors import DraftsmithError
from draftsmith.formats import ENGINES, FORMATS, USUAL_ENGINE
from draftsmith.heads import HEADS, METHODS
from draftsmith.heads.base import SIZE_OPTIONS, LayerOptions
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.heads.parts.mask_token import choose_mask_token
from draftsmith.models.hardware import Hardware
from draftsmith.models.loading.target import Target
from draftsmith.models.sizes import Sizes
from draftsmith.pipeline.planning.context import for_its_context
from draftsmith.pipeline.planning.gpu_defaults import GpuDefaults
from draftsmith.pipeline.planning.memory import Footprint
from draftsmith.pipeline.planning.plan import for_engines, is_servable
from draftsmith.pipeline.planning.schedule import wanted_batch, with_step_rules
from draftsmith.pipeline.planning.shapes import Shapes
from draftsmith.pipeline.run.folder import FREE_KEYS
from draftsmith.pipeline.teachers import SERVE_IT
from draftsmith.progress import log, warn
from draftsmith.train.recipe import Data, Recipe, Train

_FOLLOW_LOGS = "data.temperature", "data.top_p", "data.max_new_tokens", "data.max_length", "max_context"
_FEW_ROWS, _SELF_WRITTEN = 10_000, 0.5
_BRIEF_MINUTES, _FEW_HELD_OUT = 5, {"data.validation_prompts": 4, "data.test_prompts": 12}


def choose_defaults(recipe: Recipe, target: Target, ranks: int, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return values by dotted key, for keys that the recipe leaves unset. `stored` are a resumed run's."""
    if target.loaded_model and target.loaded_model.is_spread:  # planned as if it had been loaded so here
        recipe = recipe.with_keys({"loading.device_map": "auto"})
    devices = len({weight.device for weight in target.lm.parameters()}) if recipe.loading.device_map else ranks
    shapes, hardware = (
        Shapes(recipe, target.loading, loaded_model=target.loaded_model),
        Hardware.like(target.lm.device, devices),
    )
    traffic = Traffic.sampled(recipe.data.sources) if stored is None else UNLOGGED
    chosen = defaults_for(recipe, shapes, hardware, stored, traffic)
    if stored is None:
        chosen |= _mask_token(recipe, target) | _image_inputs(recipe, target)
    if traffic != UNLOGGED and (followed := [f"{key}={chosen[key]}" for key in _FOLLOW_LOGS if key in chosen]):
        log(f"The logs show {traffic.describe()}. Unless you set them: {', '.join(followed)}.")
    if share := chosen.get("data.self_written"):
        log(f"The data is small, so the target writes {share:.0%} of the prompts. data.self_written sets that.")
    if hardware.gpu and not Footprint(sized := recipe.with_unset(chosen), shapes.trainee(sized), hardware).fits():
        advice = "" if recipe.teacher.endpoints else f" {SERVE_IT}"
        warn(f"This run may not fit in the GPU's memory. Add --dry-run to see what to change.{advice}")
    return chosen


def defaults_for(
    recipe: Recipe,
    shapes: Shapes,
    hardware: Hardware,
    stored: Mapping[str, Any] | None = None,
    traffic: Traffic = UNLOGGED,
) -> dict[str, Any]:
    """A resumed run keeps what it chose to train, and chooses again only how the work is done."""
    if stored == {}:  # it began with the schema's
        return {}
    if stored:
        sized = recipe.with_unset(_kept(recipe, stored))
    else:
        sized = recipe.for_its_engine().with_unset(_head_sizes(recipe, shapes, hardware) | _mix(recipe, traffic))
        sized = sized.with_unset(for_engines(recipe, shapes.target))
    width = shapes.target.lm.width
    if not stored:
        sized = for_its_context(sized.with_unset(_substitutes(sized)), traffic, bool(hardware.gpu))
    sized = sized.with_unset(traffic.sampling())
    if hardware.gpu:
        gpus = GpuDefaults(shapes, hardware, hardware.gpu, traffic)
        sized = gpus.for_any_run(sized) if stored else gpus.for_new_run(sized)
    else:
        sized = _logged_lengths(sized if stored else _held_out_for_cpus(sized), traffic)
        sized = sized if stored else _step_for_cpus(sized, width, hardware.devices)
        if hardware.devices > 1 or sized.train.batch_tokens > Train().batch_tokens:
            sized = _rows_for_cpus(sized)
    if not stored:
        sized = with_step_rules(sized, width, METHODS.get(recipe.method, DraftModel).learning_rate)
    given = recipe.given()
    return {key: value for key, value in sized.given().items() if key not in given}


def with_defaults(recipe: Recipe, chosen: Mapping[str, Any]) -> Recipe:
    return recipe.with_unset(chosen)


def _kept(recipe: Recipe, stored: Mapping[str, Any]) -> dict[str, Any]:
    kept, given = {key: value for key, value in stored.items() if key not in FREE_KEYS}, recipe.given()
    for key, value in kept.items():
        if given.get(key, value) != value:
            raise DraftsmithError(
                f"This run began with {key} chosen as {value}, so it cannot go on with {given[key]}. Leave the key out "
                "to resume, or choose another --out."
            )
    return kept


def _head_sizes(recipe: Recipe, shapes: Shapes, hardware: Hardware) -> dict[str, Any]:
    """Return the sizes in which a new head should differ from its target. The counts of heads go only together."""
    if recipe.init_from or not isinstance(recipe.options, LayerOptions):
        return {}
    lm = shapes.target.lm
    own = Sizes.of(lm)
    chosen = HEADS[recipe.method].default_sizes(recipe.options, Sizes.servable(lm), bool(hardware.gpu))
    counts_given = any(option.endswith("_heads") for option in recipe.drafter.keys() & SIZE_OPTIONS)
    return {
        f"drafter.{option}": getattr(chosen, name)
        for option, name in (SIZE_OPTIONS | {"rope_parameters": "rope"}).items()
        if getattr(chosen, name) != getattr(own, name) and not (counts_given and option.endswith("_heads"))
    }


def _mask_token(recipe: Recipe, target: Target) -> dict[str, int]:
    """The mask token is always recorded, since a fine-tune of the target may pad with another token."""
    if recipe.init_from or "mask_token_id" in recipe.drafter or not hasattr(recipe.options, "mask_token_id"):
        return {}
    return {"drafter.mask_token_id": choose_mask_token(target)}


def _image_inputs(recipe: Recipe, target: Target) -> dict[str, bool]:
    """A new head learns from what its first engine will give it at an image's positions."""
    layouts = ENGINES[recipe.first_engine or USUAL_ENGINE].image_embedding_layouts
    is_open = target.processor and not recipe.init_from and "image_embeddings" not in recipe.drafter
    if not (is_open and METHODS.get(recipe.method, DraftModel).layout in layouts):
        return {}
    rows = (row for source in recipe.data.sources for row in islice(Reader(source), SAMPLED_ROWS))
    return {"drafter.image_embeddings": True} if any(images_in(row.messages) for row in rows) else {}


def _substitutes(recipe: Recipe) -> dict[str, bool]:
    """Where an engine rules out an option of a new head, the nearest one that all engines have takes its place."""
    engines = [] if recipe.init_from else recipe.engines
    options = (pair for name in engines for pair in FORMATS[name].substitutes(recipe.method, recipe.options).items())
    keys = {f"drafter.{option}": value for option, value in options}
    return {key: value for key, value in keys.items() if is_servable(recipe.with_unset({key: value}), engines)}


def _mix(recipe: Recipe, traffic: Traffic) -> dict[str, float]:
    """A new drafter that learns from a few prompts of one kind is weak on all others. Logs are taken as the traffic."""
    data = recipe.data
    if not (recipe.minutes and data.sources and data.answers == "target") or recipe.init_from or traffic != UNLOGGED:
        return {}
    counts = [estimate_records(source) for source in data.sources]
    if not all(counts) or sum(filter(None, counts)) >= _FEW_ROWS:
        return {}
    return {"data.self_written": _SELF_WRITTEN} | (
        {} if "data.self_written" in recipe.given() else {"data.top_up": True}
    )


def _held_out_for_cpus(recipe: Recipe) -> Recipe:
    """Writing the usual number of prompts would leave a brief run no time for its training data."""
    is_brief = recipe.minutes and recipe.minutes < _BRIEF_MINUTES and not (recipe.data.sources or recipe.init_from)
    return recipe.with_unset(_FEW_HELD_OUT) if is_brief else recipe


def keys_from_logs(recipe: Recipe, traffic: Traffic) -> Recipe:
    """Set the sampling and the lengths, for a run whose data is a copy of logs without their settings."""
    return _logged_lengths(recipe.with_unset(traffic.sampling()), traffic)


def _logged_lengths(recipe: Recipe, traffic: Traffic) -> Recipe:
    usual = Data()
    if answer := traffic.answer_length(usual.max_new_tokens):
        recipe = recipe.with_unset({"data.max_new_tokens": answer})
    prompt = traffic.prompt_tokens or usual.max_length - usual.max_new_tokens
    length = prompt + recipe.data.max_new_tokens
    is_logged = answer or traffic.prompt_tokens
    return recipe.with_unset({"data.max_length": length}) if is_logged and length > usual.max_length else recipe


def _step_for_cpus(recipe: Recipe, width: int, ranks: int) -> Recipe:
    """No budget on a CPU has too many steps. With several ranks, a step always has an example for each."""
    tokens = max(wanted_batch(width, None), (ranks - 1) * recipe.data.max_length + 1)
    return recipe if tokens == Train().batch_tokens else recipe.with_unset({"train.batch_tokens": tokens})


def _rows_for_cpus(recipe: Recipe) -> Recipe:
    """Room for two of the longest examples, so that one row for each rank holds such a step. Rows are not padded."""
    row = 2 * recipe.data.max_length
    return recipe.with_unset({"train.micro_batch_tokens": row}) if row > Train().micro_batch_tokens else recipe
