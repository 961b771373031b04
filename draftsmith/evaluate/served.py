"""A drafter in a running engine: its acceptance from the engine's counters, and its speed, and what a round costs."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any, Self

from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.images.processor import Processor
from draftsmith.decode.sequence import Request
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate import round_timing
from draftsmith.evaluate.figures import bootstrap, interval, ratio
from draftsmith.evaluate.prediction.engine_costs import DrafterShape, EngineCosts
from draftsmith.formats import ENGINES
from draftsmith.formats.engines.base import ServingEngine
from draftsmith.formats.engines.counters import Reply, decoded_tokens
from draftsmith.progress import log, progress_bar, warn
from draftsmith.registry import alternatives

_CONCURRENCIES, _MOST_AT_ONCE = (1, 4, 16), 1024


@dataclass(frozen=True)
class Subject:
    """What the measured costs are stored under."""

    target: str  # its fingerprint
    drafter: DrafterShape
    named_hardware: str | None
    local_hardware: str

    def hardware(self, endpoint: Endpoint) -> str:
        """A server's address is left out, since predictions are published in model cards."""
        return self.named_hardware or (self.local_hardware if endpoint.is_local else "another machine")


@dataclass(frozen=True)
class Servers:
    """The prompts go as token ids, so that no server's chat template can change them."""

    speculative: str
    baseline: str | None
    concurrencies: Sequence[int]

    @classmethod
    def named(cls, endpoint: str | None, baseline: str | None, concurrencies: Sequence[int]) -> Self | None:
        if (baseline is not None and endpoint is None) or (concurrencies and baseline is None):
            raise DraftsmithError("Timing takes two servers: --endpoint with the drafter, --baseline-endpoint without.")
        if not all(1 <= count <= _MOST_AT_ONCE for count in concurrencies):
            raise DraftsmithError(f"--concurrency takes numbers from 1 to {_MOST_AT_ONCE:,}.")
        return None if endpoint is None else cls(endpoint, baseline, concurrencies or _CONCURRENCIES)

    def measure(
        self, requests: Sequence[Request], adapted: bool, subject: Subject | None, processor: Processor | None = None
    ) -> dict[str, Any]:
        """`adapted` says that the target is a LoRA adapter. With a `subject`, the rounds' costs are stored."""
        with ExitStack() as stack:
            urls = [url for url in (self.speculative, self.baseline) if url is not None]
            endpoints = [stack.enter_context(_opened(url, max(self.concurrencies), adapted)) for url in urls]
            for endpoint in endpoints:
                endpoint.processor = processor
            found = _acceptance(endpoints[0], requests)
            if self.baseline is not None:
                endpoints[1].request_fields = endpoints[0].request_fields
                _ask_each(endpoints[1], requests)  # so that both are warm, and have cached the same prefixes
                found["by_concurrency"] = [_race(endpoints, requests, count) for count in self.concurrencies]
            return found | (_stored_costs(endpoints, requests, found, subject) if subject else {})


def _stored_costs(
    endpoints: Sequence[Endpoint], requests: Sequence[Request], found: dict[str, Any], subject: Subject
) -> dict[str, Any]:
    """Measure and store what a round costs, and return the keys that this adds to what was `found`."""
    server, length, more = endpoints[0], found["num_speculative_tokens"], {}
    known = {"engine": found["engine"], "hardware": subject.hardware(server), "num_speculative_tokens": length}
    if (engine := ENGINES[found["engine"]]).reports_timings:
        typical = sorted((request.prompt for request in requests), key=len)[len(requests) // 2]
        try:
            sweeps = round_timing.time_rounds(engine, server, next(iter(endpoints[1:]), None), typical, length)
            known["file_type"] = engine.served_file_type(server)
        except (DraftsmithError, RowRefused) as reason:
            warn(f"The cost of a round was not measured: {reason}")
            return {}
        parts = [round_timing.costs_of(sweeps, length, bool(subject.drafter.block_size))]
        more["stops_early"] = any(drafted < length for sweep in sweeps for drafted, _ in sweep.rounds)
    elif "by_concurrency" in found:
        parts = [_whole_round(found, race, bool(subject.drafter.block_size)) for race in found["by_concurrency"]]
    else:
        log("The cost of a round was not measured: for this engine, that takes --baseline-endpoint too.")
        return {}
    costs = [EngineCosts(drafter=subject.drafter, **known, **part) for part in parts]
    for measured in costs:
        measured.save(subject.target)
    return more | {"costs": list(map(asdict, costs))}


def _whole_round(found: dict[str, Any], race: dict[str, Any], drafts_blocks: bool) -> dict[str, Any]:
    """Share what a round costs beyond a plain step evenly among the drafter's steps."""
    beyond = max(0.0, found["mean_accepted_length"] / race["speedup"] - 1)
    step = beyond if drafts_blocks else beyond / found["num_speculative_tokens"]
    return {
        "batch_size": race["batch_size"],
        "first_draft_step": step,
        "further_draft_step": step * (not drafts_blocks),
    }


@contextmanager
def _opened(url: str, connections: int, adapted: bool) -> Iterator[Endpoint]:
    with closing(Endpoint(url, "", ChatOptions(), connections)) as endpoint:
        endpoint.model = endpoint.served_model(adapted)
        yield endpoint


def _ask(endpoint: Endpoint, request: Request) -> Reply:
    try:
        return endpoint.complete(request.prompt, request.sampling)
    except RowRefused as refusal:
        raise DraftsmithError(
            f"{endpoint.name} refused a prompt with {refusal}. Check its target and context."
        ) from None


def _timed(endpoint: Endpoint, request: Request) -> tuple[int, float]:
    """Return the number of tokens in the answer, and the seconds that it took."""
    started = time.perf_counter()
    return _ask(endpoint, request)["usage"]["completion_tokens"], time.perf_counter() - started


def _ask_each(endpoint: Endpoint, requests: Sequence[Request]) -> list[Reply]:
    replies = []
    with progress_bar("Asking the engine") as show:
        for done, request in enumerate(requests, start=1):
            replies.append(_ask(endpoint, request))
            show(done / len(requests), f"{done} prompts")
    return replies


def engine_behind(metrics: str, owner: str | None = None) -> ServingEngine | None:
    """Tell the engine by the prefix of its metrics, which is also the `owner` of the models that it lists."""
    for engine in ENGINES.values():
        if owner == engine.metrics_prefix or f"\n{engine.metrics_prefix}:" in f"\n{metrics}":
            return engine
    return None


def no_counters(endpoint: Endpoint) -> DraftsmithError:
    advice = alternatives(engine.metrics_advice for engine in ENGINES.values())
    return DraftsmithError(f"{endpoint.name} has no speculative-decoding counters. Start it with a drafter: {advice}.")


def _acceptance(endpoint: Endpoint, requests: Sequence[Request]) -> dict[str, Any]:
    """τ is the returned tokens over the rounds, as ours is. The engines' own differ in an answer's last round.

    There one engine counts accepted tokens that it never returns, and another counts no round if it drafted nothing.
    """
    first_reading, owner = endpoint.metrics(), endpoint.models()[0].get("owned_by")
    if engine := engine_behind(first_reading, owner):
        endpoint.request_fields = engine.request_fields
    replies, last_reading = _ask_each(endpoint, requests), endpoint.metrics()
    if not (engine := engine_behind(last_reading, owner)):
        raise no_counters(endpoint)
    before, after, tokens = engine.counters(first_reading), engine.counters(last_reading), decoded_tokens(replies)
    counts = engine.counts_of(replies, engine.draft_counts(before, after), endpoint)
    if not (after.has_drafter or counts.drafted):
        raise no_counters(endpoint)
    if not counts.drafts or counts.drafted <= 0:
        raise DraftsmithError(f"{endpoint.name} drafted nothing for these prompts. Check its drafter, and try again.")
    rounds, positions = max(counts.drafts, tokens - counts.accepted), sorted(after.accepted_by_position)
    by_position = after.accepted_by_position - before.accepted_by_position
    is_exact = by_position.total() in (0, counts.accepted)  # Large counters may be printed with too few digits.
    return {
        "url": endpoint.name,
        "engine": engine.name,
        "num_speculative_tokens": max(len(positions), -(-counts.drafted // counts.drafts)),
        "rounds": rounds,
        "tokens": tokens,
        "drafted": counts.drafted,
        "accepted": counts.accepted,
        "mean_accepted_length": tokens / rounds,
        "acceptance_rate": counts.accepted / counts.drafted,
        "cumulative_acceptance": [by_position[at] / rounds for at in positions if is_exact],
    }


def _race(endpoints: Sequence[Endpoint], requests: Sequence[Request], concurrency: int) -> dict[str, Any]:
    """The servers take turns at waves of requests, so that they can share a device. Times include the prefill."""
    waves = max(2, -(-len(requests) // concurrency))
    order = list(islice(cycle(range(len(requests))), waves * concurrency))
    answers: list[list[tuple[int, float]]] = [[], []]
    with ThreadPoolExecutor(concurrency) as pool, progress_bar(f"Timing {concurrency} at once") as show:
        for wave in range(waves):
            batch = [requests[at] for at in order[wave * concurrency : (wave + 1) * concurrency]]
            for side in wave % 2, 1 - wave % 2:
                answers[side] += pool.map(_timed, [endpoints[side]] * concurrency, batch)
            show((wave + 1) / waves, f"{len(answers[0])} requests")
    ours, theirs = (concurrency * sum(n for n, _ in side) / sum(seconds for _, seconds in side) for side in answers)
    return {
        "batch_size": concurrency,
        "tokens_per_second": ours,
        "baseline_tokens_per_second": theirs,
        "speedup": ours / theirs,
        "interval": interval(ratio(*(ratio(*bootstrap(order, side)) for side in answers))),
    }
