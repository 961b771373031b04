"""The entry point of evaluation."""

import time
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, Source, evenly_spaced
from draftsmith.decode.pairing import Pairing, load_pairing
from draftsmith.decode.settings import Sampling, Speculation, without_none
from draftsmith.distill.author import Author
from draftsmith.distill.heldout import invent_rows
from draftsmith.distill.store import Store
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.measure import measure
from draftsmith.evaluate.results import RESULTS, Evaluation
from draftsmith.files import writing
from draftsmith.formats.folder import HELD_OUT
from draftsmith.progress import log, warn
from draftsmith.target.loading import Loading

# With no prompts and no limit given, the answer should come soon however large the target is.
_QUICK_PROMPTS, _QUICK_SECONDS = 8, 120
_UNRECORDED_NEW_TOKENS = 128


def evaluate_drafter(
    drafter: str | PathLike[str],
    *,
    target: str | PathLike[str] | None = None,
    data: str | PathLike[str] | None = None,
    limit: int | None = None,
    out: str | PathLike[str] | None = None,
    batch_size: int = 1,
    **options: Any,
) -> Evaluation:
    """Measure acceptance and speedup, as `draftsmith eval` does.

    `options` are those of `Decoder.from_pretrained` and `Decoder.generate`. Without `data`, the prompts are the
    drafter's held-out ones, or else the target writes some.
    """
    name, options = fspath(drafter), without_none(options)
    speculation = Speculation.take(options, "decoding settings")
    loading = Loading.take(options, "decoding settings")
    Sampling.parse(options, "decoding settings")
    if batch_size < 1 or (limit is not None and limit < 1):
        raise DraftsmithError("The batch size and the limit must be at least 1.")
    if out is not None and (Path(out) / RESULTS).exists():
        raise DraftsmithError(f"{Path(out) / RESULTS} holds other results. Choose another --out, or remove the file.")

    held_out = Path(name) / HELD_OUT
    rows = []
    if data is not None or held_out.is_file():
        reader = Reader(Source(path=str(held_out)) if data is None else Source.from_string(fspath(data)))
        rows = evenly_spaced(reader, limit)
        if skipped := reader.describe_skipped():
            warn(skipped)
    pairing = load_pairing(fspath(target) if target else None, name, speculation, loading)
    if out is not None:
        with writing(Path(out)):
            Path(out).mkdir(parents=True, exist_ok=True)

    quick = not rows and limit is None
    rows = rows or _self_written(pairing, limit or _QUICK_PROMPTS)
    deadline = time.monotonic() + _QUICK_SECONDS if quick else None
    evaluation = measure(pairing, name, rows, evaluation_sampling(pairing, options), batch_size, deadline)
    if out is not None:
        evaluation.save(Path(out))
    return evaluation


def evaluation_sampling(pairing: Pairing, given: dict[str, Any]) -> Sampling:
    """Greedy, unless the caller or the drafter's record of its traffic says otherwise."""
    defaults: dict[str, Any] = {"temperature": 0.0, "seed": 0, "max_new_tokens": _UNRECORDED_NEW_TOKENS}
    if pairing.folder and pairing.folder.card:
        defaults |= pairing.folder.card.answers.model_dump()
    return Sampling.resolve(defaults | given, pairing.target.generation_config)


def _self_written(pairing: Pairing, count: int) -> list[Row]:
    log(f"No --data was given, so the target writes {count} prompts.")
    target = pairing.original()  # whose cache it is
    author = Author(Store(target), pairing.chat, Sampling(seed=0), target.lm.context_length or 2048)
    return invent_rows(author, "evaluation", count, batch_size=count)
