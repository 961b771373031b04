"""`train --dry-run`: the plan in words. Nothing is trained or written."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from draftsmith.data.records.traffic import UNLOGGED, Traffic
from draftsmith.distill.store import cache_home
from draftsmith.distill.students import CUT, FRESH
from draftsmith.errors import DraftsmithError
from draftsmith.models.anatomy import tensor_parallel_sizes
from draftsmith.models.hardware import GPUS_OF_A_MACHINE, Hardware
from draftsmith.models.loading.quantization import stored_quantization
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import CausalLM
from draftsmith.options.loading import dtype_name
from draftsmith.pipeline.planning.defaults import defaults_for
from draftsmith.pipeline.planning.memory import Footprint, count
from draftsmith.pipeline.planning.plan import (
    caches_features,
    check_serving,
    expected_tokens,
    free_disk_bytes,
    size,
    survey_data,
    with_starting_method,
)
from draftsmith.pipeline.planning.shapes import Shapes, cached_feature_bytes, feature_bytes, longest_example
from draftsmith.pipeline.planning.timing import Rates, estimate_rates, time_rates
from draftsmith.pipeline.run.choosing import candidates, stand_in
from draftsmith.pipeline.run.folder import RunFolder
from draftsmith.pipeline.run.targets import teaching_defaults, teaching_loading
from draftsmith.pipeline.teachers import SERVE_IT, check_teacher, launch_for
from draftsmith.train.batches.feed import REMOTE_STEPS_AHEAD
from draftsmith.train.recipe import Recipe
from draftsmith.train.trainee import Trainee

_CHECKPOINT_BYTES = 12  # of a trained parameter: its fp32 weight and Adam's two moments
_FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
_SHORTEST_ROW = 512


@dataclass(frozen=True)
class Plan:
    """A recipe on some hardware, with the defaults that it gets there."""

    given: Recipe
    shapes: Shapes
    stored: dict[str, Any] | None
    chosen: dict[str, Any]
    footprint: Footprint
    traffic: Traffic

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        gpu: str | None = None,
        devices: int | None = None,
        traffic: Traffic = UNLOGGED,
        nodes: int | None = None,
    ) -> Self:
        """Plan for the named GPU, or else for this machine. No weight is read for a named one."""
        loading, folder = recipe.loading, RunFolder(recipe)
        folder.check({})
        check_teacher(recipe)
        local = max(1, torch.cuda.device_count()) if loading.device_map and not gpu else 1
        devices = devices or max(local, loading.tensor_parallel_size, (nodes or 0) * (GPUS_OF_A_MACHINE if gpu else 1))
        hardware = Hardware.named(gpu, devices) if gpu else Hardware.like(loading.torch_device(), devices)
        hardware = replace(hardware, nodes=nodes or (-(-devices // GPUS_OF_A_MACHINE) if hardware.gpu else 1))
        _check_machines(recipe, hardware)
        if gpu and loading.dtype == "auto":
            loading = loading.model_copy(update={"dtype": "bfloat16"})
        stored = folder.defaults()
        teaching = {} if gpu else teaching_defaults(recipe, None, stored)
        shapes = Shapes(recipe, teaching_loading(recipe.with_unset(teaching), loading), opens_start=not gpu)
        _check_split(recipe, shapes.target.lm, devices)
        return cls._on(recipe.with_unset(teaching), shapes, hardware, stored, traffic if stored is None else UNLOGGED)

    @classmethod
    def _on(
        cls, recipe: Recipe, shapes: Shapes, hardware: Hardware, stored: dict[str, Any] | None, traffic: Traffic
    ) -> Self:
        sized = recipe.with_unset(chosen := defaults_for(recipe, shapes, hardware, stored, traffic))
        return cls(recipe, shapes, stored, chosen, Footprint(sized, shapes.trainee(sized), hardware), traffic)

    def remedies(self) -> list[str]:
        """Changes with which it would fit, each of them alone: of every kind, the smallest that is enough."""
        found = (next(filter(self._fits_with, kind), None) for kind in self._changes())
        return [self._described(change) for change in found if change]

    def _changes(self) -> Iterator[list[dict[str, Any]]]:
        recipe, footprint, lm = self.footprint.recipe, self.footprint, self.shapes.target.lm
        loading, derived = recipe.loading, getattr(recipe.options, "student", None) in (CUT, FRESH)
        rows = [footprint.row >> halved for halved in range(1, 8) if footprint.row >> halved >= _SHORTEST_ROW]
        longest = longest_example(recipe, lm)
        yield [{"train.micro_batch_tokens": row} | ({"data.max_length": row} if row < longest else {}) for row in rows]
        if footprint.trainee.language_models():
            yield [{"train.gradient_checkpointing": True}]
        if footprint.ranks > 1 and not recipe.train.on_policy:
            yield [{"train.sharding": "fsdp2"}]
        if footprint.hardware.gpu and not footprint.is_served:
            splits = (ranks for ranks in _splits(recipe, lm) if footprint.shards < ranks <= GPUS_OF_A_MACHINE)
            yield [{"loading.tensor_parallel_size": ranks} for ranks in splits]
            shares_a_machine = footprint.hardware.devices > footprint.hardware.nodes == 1
            if loading.tensor_parallel_size == 1 and shares_a_machine and not recipe.target_adapter:
                yield [{"loading.device_map": "auto"}]
            if loading.tensor_parallel_size == 1 and not (footprint.quantization or recipe.target_adapter or derived):
                yield [{"loading.quantization": _FOUR_BITS}]

    def _fits_with(self, change: dict[str, Any]) -> bool:
        hardware = replace(self.footprint.hardware, devices=self._devices_for(change))
        return self._on(self.given.with_keys(change), self.shapes, hardware, self.stored, self.traffic).footprint.fits()

    def _devices_for(self, change: dict[str, Any]) -> int:
        ranks = change.get("loading.tensor_parallel_size", 1)
        return -(-self.footprint.hardware.devices // ranks) * ranks

    def _described(self, change: dict[str, Any]) -> str:
        devices = self._devices_for(change)
        more = f" on {devices} GPUs" if devices > self.footprint.hardware.devices else ""
        return " ".join(f"--set {shlex.quote(f'{key}={json.dumps(value)}')}" for key, value in change.items()) + more


def describe_plan(
    recipe: Recipe, gpu: str | None = None, devices: int | None = None, nodes: int | None = None
) -> dict[str, str]:
    recipe = with_starting_method(recipe)
    if earlier := (folder := RunFolder(recipe)).shorter_minutes():
        return {"Run": f"{folder.path} has had {earlier:g} minutes, and would train on from its drafter"}
    if recipe.compares:
        planned = stand_in(rivals := candidates(recipe, None, check_teacher))
        methods = f"{', '.join(rival.method for rival in rivals)}. What follows is the plan for {planned.method}"
        return {"Methods": methods} | describe_plan(planned, gpu, devices, nodes)
    plan = Plan.of(recipe, gpu, devices, Traffic.sampled(recipe.data.sources), nodes)
    footprint, target = plan.footprint, plan.shapes.target
    sized, trainee = footprint.recipe, footprint.trainee
    serving = check_serving(plan.shapes.from_scratch(sized) if gpu else sized, target)
    survey = survey_data(
        sized,
        target.chat(sized.chat, sized.data.max_length),
        target.lm.context_length,
        target.lm.vocab_size,
    )
    rates, source = _rates(footprint, named=gpu is not None)

    data, trained = sized.data, count(trainee.trained().values())
    tokens = expected_tokens(sized, survey, rates, footprint.replicas)
    features, cache = tokens and tokens * cached_feature_bytes(sized, trainee), cache_home(data.cache_dir)
    cached = caches_features(sized, features, free_disk_bytes(cache))
    checkpoints = (sized.train.keep_checkpoints + 2) * trained * _CHECKPOINT_BYTES  # with the best and the next
    otherwise = "fetched again in every epoch" if footprint.is_served else "computed online instead"
    prompts = ", ".join(source.path for source in data.sources) or "self-written prompts"
    rows = f"about {survey.rows:,} rows" if survey.rows else "an open number of rows"
    unopened = f" (those of a new one: {recipe.init_from} was not opened)" if gpu and recipe.init_from else ""
    return {
        "Target": f"{recipe.target}: {count(target.lm.parameters()):,} parameters in {_precision(footprint)}",
        "Drafter": f"{recipe.method}: {trained:,} trained parameters{unopened}, into {RunFolder(recipe).path}",
        "Serving": serving,
        "Data": f"{prompts}: {rows}, with the {data.answers}'s answers",
        "Tokens": f"up to {tokens:,}" if tokens else "not known in advance; data.rows would fix them",
        "Hardware": _hardware(footprint),
        **_teacher(footprint),
        "Defaults": ", ".join(f"{key}={value}" for key, value in sorted(plan.chosen.items())) or "the usual ones",
        **_memory(plan),
        "Disk": f"checkpoints {size(checkpoints)}; features {size(features) if features else 'of unknown size'}, "
        + (f"cached in {cache}" if cached else otherwise)
        + f" ({size(free_disk_bytes(cache))} free)",
        "Time": f"{_hours(footprint, tokens, rates, cached)}, {source}" if rates else f"not timed: {source}",
    }


def _splits(recipe: Recipe, lm: CausalLM) -> list[int]:
    """The tensor-parallel sizes that this run could have."""
    loading, cut = recipe.loading, getattr(recipe.options, "student", None) == CUT and not recipe.init_from
    is_quantized = loading.quantization or stored_quantization(lm.model.config)
    is_whole = is_quantized or loading.device_map or recipe.target_adapter or cut
    return [1] if is_whole else tensor_parallel_sizes(lm)


def _check_split(recipe: Recipe, lm: CausalLM, devices: int) -> None:
    ranks, possible = recipe.loading.tensor_parallel_size, _splits(recipe, lm)
    if ranks not in possible:
        raise DraftsmithError(
            f"loading.tensor_parallel_size is {ranks}. It must divide the target's key heads, needs a target that "
            "transformers can shard, and does not go with a quantized target, a device map, target_adapter or a "
            "cut student. "
            f"Choose {' or '.join(map(str, possible))}. {SERVE_IT}"
        )
    if devices % ranks:
        raise DraftsmithError(
            f"loading.tensor_parallel_size is {ranks}, which does not divide {devices} GPUs. Give a multiple of it."
        )


def _check_machines(recipe: Recipe, hardware: Hardware) -> None:
    devices, nodes = hardware.devices, hardware.nodes
    if nodes > 1 and recipe.loading.device_map:
        raise DraftsmithError(
            f"loading.device_map spreads the target over one machine, and these {devices} devices are on {nodes}. If "
            f"one machine has them all, add --nodes 1. {SERVE_IT}"
        )
    if devices % nodes:
        raise DraftsmithError(
            f"{devices} devices cannot be spread evenly over {nodes} machines. --gpus counts those of all --nodes."
        )


def _teacher(footprint: Footprint) -> dict[str, str]:
    """Say what the servers need, and give the command for each different port among them."""
    if not footprint.is_served:
        return {}
    recipe, trainee, server = footprint.recipe, footprint.trainee, footprint.server
    urls = recipe.teacher.endpoints
    text = f"vLLM at {', '.join(urls)}. The folder {recipe.teacher.folder} must be the same there and here"
    if server:
        text += f". Each server needs {server.gpus} × {server.machine.gpu.name}, apart from the trainer's"
        text += ", and vLLM's own options for several machines" * (server.gpus > GPUS_OF_A_MACHINE)
    launch = launch_for(recipe, trainee.target, trainee.drafter.taps, footprint.hardware.gpu)
    commands = dict.fromkeys(map(launch.command, urls))
    step = (recipe.train.batch_tokens + longest_example(recipe, trainee.target.lm) // 2) * feature_bytes(trainee)
    transit = (
        f"about {size(REMOTE_STEPS_AHEAD * step)} in that folder while training fetches hidden states, and "
        f"{size((REMOTE_STEPS_AHEAD + 1) * step // footprint.hardware.nodes)} of each machine's RAM"
    )
    return {"Teacher": text, "  start": "\n".join(commands), "  in transit": transit}


def _precision(footprint: Footprint) -> str:
    dtype = dtype_name(footprint.trainee.target.lm.dtype)
    if footprint.is_served:
        return f"{dtype}, of which the trainer loads only the embedding, the final norm and the output layer"
    if bits := footprint.resident_bits:
        return f"{dtype}, with its layers in {bits} bits"
    return f"{dtype}, to which transformers expands its quantized layers here" if footprint.quantization else dtype


def _hardware(footprint: Footprint) -> str:
    hardware, shards = footprint.hardware, footprint.shards
    text = f"{hardware.devices} × {hardware.gpu.name if hardware.gpu else 'CPU process'}, {size(hardware.memory)} each"
    if hardware.nodes > 1:
        text += f", on {hardware.nodes} machines"
    if shards > 1:
        text += f"; {shards} share each copy of the target"
    if footprint.ranks > 1:
        text += f"; the drafter under {'FSDP2' if footprint.recipe.train.sharding == 'fsdp2' else 'DDP'}"
    return text


def _memory(plan: Plan) -> dict[str, str]:
    footprint = plan.footprint
    phases = footprint.phases()
    verdict = "which fits" if footprint.fits() else "which does not fit"
    lines = {"Memory": f"about {size(footprint.needed())} on each device at least, with headroom, {verdict}"}
    for phase, parts in phases.items():
        listed = ", ".join(f"{part} {size(taken)}" for part, taken in parts.items())
        lines[f"  {phase}"] = f"{size(sum(parts.values()))}: {listed}"
    if not footprint.fits():
        otherwise = "no one setting is enough. Use a larger GPU, a smaller drafter, or a shorter data.max_length too"
        lines["To fit"] = "; or ".join(plan.remedies()) or otherwise
        lines |= {} if footprint.is_served else {"Or": SERVE_IT}
    return lines


def _rates(footprint: Footprint, named: bool) -> tuple[Rates | None, str]:
    """The rates and where they come from, or else why there are none."""
    recipe, gpu = footprint.recipe, footprint.hardware.gpu
    if not footprint.fits():
        return None, "the run does not fit"
    if gpu and (named or footprint.is_served or recipe.loading.tensor_parallel_size > 1):
        return estimate_rates(footprint, gpu), f"estimated from the {gpu.name}'s data sheet"
    if footprint.is_served:
        return None, "a dry run asks no server. Add --hardware for an estimate"
    if recipe.loading.tensor_parallel_size > 1:
        return None, "one process cannot load a tensor-parallel target"
    try:
        target = load_target(recipe.target, teaching_loading(recipe, recipe.loading))
        return time_rates(Trainee(recipe, target)), "as timed here"
    except DraftsmithError as error:
        return None, str(error)


def _hours(footprint: Footprint, tokens: int | None, rates: Rates, cached: bool) -> str:
    recipe, replicas = footprint.recipe, footprint.replicas
    training = 1 / (1 / rates.train + (not cached) / rates.prefill)
    pace = f"writing {replicas * rates.write:,.0f} and training {replicas * training:,.0f} tokens/s"
    if recipe.minutes:
        return f"{recipe.minutes / 60:.2f} hours as asked, {pace}"
    if not tokens:
        return pace
    train = recipe.train
    seen = tokens * train.epochs if train.steps is None else train.steps * train.batch_tokens
    writes = recipe.data.answers == "target"
    prefilled = seen if not cached else 0 if writes else min(seen, tokens)
    seconds = writes * tokens / rates.write + prefilled / rates.prefill + seen / rates.train
    return f"about {seconds / replicas / 3600:.2f} hours, {pace}"
