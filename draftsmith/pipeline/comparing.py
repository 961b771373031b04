"""The entry point of comparing two drafters."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike, fspath
from typing import Any

from draftsmith.decode.model_pair import NGRAM, NONE, ModelPair, drafter_name, load_pair
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.comparison import Comparison, compare, taps_of
from draftsmith.evaluate.prediction.deployment import Serving
from draftsmith.formats import USUAL_ENGINE
from draftsmith.formats.folder import DrafterFolder
from draftsmith.models.loading.target import Target
from draftsmith.options import Options
from draftsmith.options.decoding import PairConfig, Speculation
from draftsmith.options.loading import Loading
from draftsmith.pipeline.evaluation import evaluation_sampling, own_rows, self_written
from draftsmith.pipeline.measured_target import target_to_measure, teacher_at
from draftsmith.progress import warning_once

_SELF_WRITTEN = 24
_SPARE = 8  # This many rows are read for each that is wanted, since those that were trained on are left out.


@warning_once()
def compare_drafters(
    a: str | PathLike[str],
    b: str | PathLike[str],
    *,
    target: str | PathLike[str] | None = None,
    data: Any = None,
    limit: int | None = None,
    turns: int | None = None,
    endpoint: str | None = None,
    shared_dir: str | PathLike[str] | None = None,
    engine: str | None = None,
    hardware: str | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> Comparison:
    """Replay two drafters on the same answers, as `draftsmith compare` does. The difference is `b`'s τ less `a`'s.

    `data`, `endpoint` for a served teacher, and the `options` for sampling and loading are those of
    `evaluate_drafter`. Without `data`, the prompts are both drafters' held-out ones. The target, the chat settings and
    the sampling are by default those of `a`. The speedups are for `batch_size` requests in `engine` on `hardware`.
    """
    names, given = [drafter_name(a), drafter_name(b)], Options.of(options)
    serving = Serving(engine or USUAL_ENGINE, hardware, batch_size)
    if (
        given.speculation != Speculation()
        or given.pair_config != PairConfig()
        or given.loading.tensor_parallel_size > 1
    ):
        raise DraftsmithError("A comparison replays chains in one process. Use `eval` for the other options.")
    if {NONE, NGRAM} & set(names):
        raise DraftsmithError("A comparison takes two drafters. `eval` compares one with lookup and plain decoding.")
    if any(number is not None and number < 1 for number in (limit, turns)):
        raise DraftsmithError("The limit and the turns must be at least 1.")
    if shared_dir is not None and endpoint is None:
        raise DraftsmithError("--shared-dir is where a teacher writes hidden states. Name the teacher with --endpoint.")

    folders = [DrafterFolder.open(name, given.loading.trust_remote_code) for name in names]
    asked = (
        row for name in (names if data is None else names[:1]) for row in own_rows(name, data, limit and _SPARE * limit)
    )
    rows = list(asked) if data is not None else list({row.content_key(): row for row in asked}.values())
    measured = target_to_measure(fspath(target) if target else None, folders[0], given.loading, endpoint is not None)
    pairs = load_both(measured, folders, given.loading)
    teacher = LocalTeacher(pairs[0].target) if endpoint is None else teacher_at(endpoint, shared_dir, *pairs)
    if teacher is None:
        raise DraftsmithError(
            f"--endpoint must be a teacher that writes the hidden states of the layers {taps_of(pairs)}. "
            "`train --endpoint --dry-run` prints its command."
        )
    with closing(teacher):
        rows = rows or self_written(pairs[0], limit or _SELF_WRITTEN, teacher)
        return compare(pairs, teacher, rows, evaluation_sampling(pairs[0], given.sampling), serving, turns, limit=limit)


def load_both(target: Any, folders: Sequence[DrafterFolder], loading: Loading) -> list[ModelPair]:
    """Load the drafters for one target, which is the given one or else the first drafter's."""
    if adapting := next((folder.name for folder in folders if folder.adapter), None):
        raise DraftsmithError(f"{adapting} adapts its target, so no other drafter sees the same answers. Use `eval`.")
    first = load_pair(target, folders[0], Speculation(), loading)
    shared: Target = first.target
    return [first, load_pair(shared, folders[1], Speculation(), loading)]
