"""`diagnose` checks every fast path against its reference, and then measures decoding and training speed."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import Qwen3Config

from draftsmith.decode.runner import captures
from draftsmith.doctor import sizes
from draftsmith.doctor.bench import Bench, random_target
from draftsmith.doctor.collectives import all_reduce_rate, check_collectives
from draftsmith.doctor.decoding import plain_step, tree_round
from draftsmith.doctor.figures import Figure
from draftsmith.doctor.rounds import check_rounds
from draftsmith.doctor.training import check_compiled_step, eagle3_training
from draftsmith.errors import DraftsmithError, WrongResult
from draftsmith.models.checks.outcome import Check
from draftsmith.models.checks.support import CAPTURED, FUSED, TREES, TRITON
from draftsmith.models.fast_paths.arithmetic import prefers_bfloat16
from draftsmith.models.loading.target import Target, load_target
from draftsmith.options.loading import Loading, dtype_name
from draftsmith.progress import log, quiet_unless
from draftsmith.train.distributed.ranks import Ranks, own_sharding
from draftsmith.train.seeding import restoring_random_state

FORMAT_VERSION = 1

# This model's weights are large, so every token depends on its context, and in float32 any fault changes an answer.
_SMALL = sizes.qwen3(128, layers=2, heads=2, kv_heads=1, vocab_size=512) | {"initializer_range": 0.2}
_RATES: dict[str, Callable[[Bench], Figure]] = {
    "Plain step, ms": plain_step,
    f"Round with a tree of {sizes.TREE_NODES}, plain steps": tree_round,
    "EAGLE-3 training, tokens/s": eagle3_training,
}
_WORST_FIRST = "wrong", "failed", "passed", "unused"

Checks = dict[str, list[Check]]


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, Any]  # the device, the versions, and the measured bandwidth and arithmetic
    ranks: int
    checks: Checks  # keyed by the model that they ran on. With several ranks, each check has its worst outcome.
    rates: dict[str, Figure]  # as measured on the first rank

    @property
    def ok(self) -> bool:
        """Whether no result was wrong. A fast path that could not run is no fault if it has a slower fallback."""
        return not any(check.status == "wrong" for checks in self.checks.values() for check in checks)

    def to_json(self) -> dict[str, Any]:
        """The JSON is safe to share: it holds none of the user's paths or text, and names errors only by class."""
        checks = [
            {"on": subject, "name": check.name, "status": check.status, "reason": check.reason}
            for subject, checks in self.checks.items()
            for check in checks
        ]
        rates = [{"work": work, **asdict(figure)} for work, figure in self.rates.items()]
        known = {"ok": self.ok, "machine": self.machine, "ranks": self.ranks}
        return {"format_version": FORMAT_VERSION, **known, "checks": checks, "rates": rates}


def diagnose(target: str | None = None, **options: Any) -> Diagnosis:
    """Run the fast paths on this device against their references, on `target` or else on a random model.

    The options are `device`, `dtype`, `device_map`, `quantization`, `trust_remote_code` and `execution`. Under
    `accelerate launch` every rank checks its own device, all check the collectives, and all get the result.
    """
    loading = Loading.parse(options, "options")
    if loading.tensor_parallel_size > 1:
        raise DraftsmithError("Each rank is checked with a whole model of its own. Leave out tensor_parallel_size.")
    with own_sharding("ddp"):
        ranks = Ranks()
        if ranks.size > 1:
            loading = loading.model_copy(update={"device": ranks.device})
        device = loading.torch_device()
        with restoring_random_state(device), quiet_unless(ranks.is_main), ranks.watchdog.watching():
            size = sizes.ON_A_GPU if device.type == "cuda" else sizes.ELSEWHERE
            shared = {f"{ranks.size} ranks": check_collectives(ranks, device)} if ranks.size > 1 else {}
            rates = {}
            if shared and all(ranks.gather(all(check.passed for checks in shared.values() for check in checks))):
                rates["All-reduce, GB/s"] = all_reduce_rate(ranks, device, size.buffer_bytes)
            found = ranks.on_each(lambda: _on_one_device(target, loading, size, shared))
    checks = _worst([diagnosis.checks for diagnosis in found])
    return replace(found[0], ranks=ranks.size, checks=checks, rates=found[0].rates | rates)


def _on_one_device(name: str | None, loading: Loading, size: sizes.Size, shared: Checks) -> Diagnosis:
    checks: Checks = {}
    rates: dict[str, Figure] = {}
    with TemporaryDirectory() as scratch:

        def examined(
            subject: str, loading: Loading, load: Callable[[Loading], Target], is_users: bool = False
        ) -> Bench | None:
            """Load and check a model. Returns None if it cannot decode here, but raises an error in the user's own."""
            log(f"Checking {(subject := f'{subject} in {dtype_name(loading.torch_dtype())}')}.")
            bench = Bench(size, loading, Path(scratch))
            try:
                bench.target = replace(load(loading), eos_ids=frozenset())
            except DraftsmithError as error:
                if is_users and not isinstance(error, WrongResult):
                    raise
                checks[subject] = [Check(TREES, "wrong", "differs from its reference")]
                return None
            checks[subject] = _decoding_checks(bench)
            return bench

        def random(config: dict[str, Any]) -> Callable[[Loading], Target]:
            return lambda loading: random_target(Qwen3Config(**config), loading)

        plain = Loading(device=loading.device, execution=loading.execution)
        machine = Bench(size, plain.model_copy(update={"dtype": loading.dtype}), Path(scratch))
        if name:
            bench = examined("the target", loading, lambda loading: load_target(name, loading), is_users=True)
        else:
            bench = examined("a random model", machine.loading, random(size.config))
        main = next(iter(checks.values()))
        examined("a small model", plain.model_copy(update={"dtype": "float32"}), random(_SMALL))
        if machine.dtype == torch.float32 and prefers_bfloat16(machine.device, size.config["hidden_size"]):
            # That is how a run loads its target on such a CPU.
            examined("a random model", plain.model_copy(update={"dtype": "bfloat16"}), random(size.config))

        if bench:
            log("Checking the training step.")
            main.append(compiled := check_compiled_step(bench))
            bench.size = replace(size, compiles=compiled.passed)
            log("Measuring the rates.")
            for work, measure in _RATES.items():
                bench.release_memory()
                if not (timed := Check.of(f"Timing: {work}", _recording(rates, work, measure, bench))).passed:
                    main.append(timed)
        return Diagnosis((bench or machine).describe(), 1, checks | shared, rates)


def _decoding_checks(bench: Bench) -> list[Check]:
    """The checks made while loading, with a reason for each that was skipped, and then the checks of whole rounds."""
    target = bench.target
    captures(target, None)
    wanted = target.loading.execution == "graph" or (target.loading.execution == "auto" and bench.device.type == "cuda")
    unused = {
        TRITON: "needs CUDA and Triton",
        FUSED: "needs plain Llama, Mistral, Qwen2 or Qwen3 layers on one device",
        CAPTURED: "needs the paths above, and one device" if wanted else "is for CUDA, or for --execution graph",
    }
    tried = {check.name: check for check in target.lm.checks}
    listed = [tried.get(name) or Check(name, "unused", unused[name]) for name in (TREES, *unused)]
    return listed + check_rounds(bench)


def _recording(
    rates: dict[str, Figure], work: str, measure: Callable[[Bench], Figure], bench: Bench
) -> Callable[[], None]:
    return lambda: rates.update({work: measure(bench)})


def _worst(by_rank: list[Checks]) -> Checks:
    worst: dict[tuple[str, str], Check] = {}
    for rank, checks in enumerate(by_rank):
        for key, check in (((subject, found.name), found) for subject in checks for found in checks[subject]):
            if key not in worst or _WORST_FIRST.index(check.status) < _WORST_FIRST.index(worst[key].status):
                is_named = len(by_rank) > 1 and check.status in ("wrong", "failed")
                worst[key] = replace(check, reason=f"{check.reason} on rank {rank}") if is_named else check
    return {subject: [check for (on, _), check in worst.items() if on == subject] for subject, _ in worst}
