"""Timing speculative against plain decoding: the same engine, dtype and prompts, interleaved in one run."""

import time
from collections.abc import Sequence
from dataclasses import replace

from draftsmith.data.rows import Row
from draftsmith.decode.engine import Engine
from draftsmith.decode.pairing import Pairing
from draftsmith.decode.sequence import Generation, Request, room_after
from draftsmith.decode.settings import Sampling
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.quality import drift, first_divergence
from draftsmith.evaluate.results import Evaluation, environment, figures
from draftsmith.progress import progress_bar

_PLAIN = "plain"
_WARM_UP_TOKENS = 6


def measure(
    pairing: Pairing, name: str, rows: Sequence[Row], sampling: Sampling, batch_size: int, deadline: float | None = None
) -> Evaluation:
    """Decode `rows` with each proposer, or as many of them as fit before `deadline`."""
    requests = requests_for(pairing, rows, sampling)
    engines = _engines(pairing, batch_size)
    answers = _interleaved(engines, requests, batch_size, deadline)
    plain, chosen = answers[_PLAIN], answers[list(engines)[-1]]

    def summary(proposer: Sequence[Generation], indices: Sequence[int]) -> dict:
        return figures((proposer[index].stats for index in indices), (plain[index].stats for index in indices))

    everything = range(len(plain))
    categories: dict[str, list[int]] = {}
    for index in everything:
        categories.setdefault(rows[index].category or "uncategorised", []).append(index)
    divergences = [
        {"prompt": index, **found}
        for index in everything
        if sampling.greedy and (found := first_divergence(pairing.target, plain[index], chosen[index]))
    ]
    target, moved = pairing.target, None
    if pairing.folder and pairing.folder.adapter:
        moved = drift(pairing.original(), target, requests[: len(plain)], batch_size)
    speculation = pairing.speculation.model_dump() | {"lookup": engines[list(engines)[-1]].proposer.uses_lookup}
    return Evaluation(
        target=target.identity.id,
        drafter=name,
        settings={**sampling.model_dump(mode="json"), **speculation, "batch_size": batch_size},
        environment=environment(target),
        **summary(chosen, everything),
        identical=len(plain) - len(divergences) if sampling.greedy else None,
        divergences=divergences,
        by_category={category: summary(chosen, indices) for category, indices in categories.items()},
        by_proposer={proposer: summary(answers[proposer], everything) for proposer in engines if proposer != _PLAIN},
        drift=moved,
    )


def requests_for(pairing: Pairing, rows: Sequence[Row], sampling: Sampling) -> list[Request]:
    """The first turn of each row. One that does not fit is named before anything is decoded."""
    chat, requests = pairing.chat, []
    for index, row in enumerate(rows):
        prompt = chat.first_prompt(row)
        try:
            room_after(prompt, pairing.target)
        except DraftsmithError as error:
            raise DraftsmithError(f"{row.origin}: {error}") from None
        requests.append(Request(prompt, sampling.for_sequence(index)))
    return requests


def _engines(pairing: Pairing, slots: int) -> dict[str, Engine]:
    """Plain decoding first, and last what was asked for. Drafter and lookup also run alone, to share the credit."""
    target, drafter, speculation = pairing.target, pairing.drafter, pairing.speculation
    lookup = speculation.uses_lookup(drafter is not None)
    engines = {_PLAIN: Engine(target, slots=slots)}
    if drafter:
        alone = speculation.model_copy(update={"lookup": False})
        if alone.num_speculative_tokens and lookup and drafter.max_depth:
            depth = min(alone.num_speculative_tokens, drafter.max_depth)
            alone = alone.model_copy(update={"num_speculative_tokens": depth})
        engines["drafter"] = Engine(target, drafter, alone, slots)
    if lookup:
        engines["lookup"] = Engine(target, None, speculation, slots)
    if drafter and lookup:
        engines["both"] = pairing.engine(slots)
    return engines


def _interleaved(
    engines: dict[str, Engine], requests: Sequence[Request], batch_size: int, deadline: float | None
) -> dict[str, list[Generation]]:
    brief = requests[0].sampling.model_copy(update={"max_new_tokens": _WARM_UP_TOKENS})
    for engine in engines.values():
        engine.run([replace(requests[0], prompt=requests[0].prompt[-16:], sampling=brief)])

    answers: dict[str, list[Generation]] = {name: [] for name in engines}
    names, began = list(engines), time.monotonic()
    with progress_bar("Measuring") as show:
        for turn, start in enumerate(range(0, len(requests), batch_size), start=1):
            # The order rotates, so that no one always runs right after the same other.
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                answers[name] += engines[name].run(requests[start : start + batch_size])
            done, now = len(answers[_PLAIN]), time.monotonic()
            show(max(done / len(requests), (now - began) / (deadline - began) if deadline else 0), f"{done} prompts")
            if deadline and now + (now - began) / turn > deadline:
                break
    return answers
