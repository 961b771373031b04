"""A drafter in a running engine: its acceptance from the engine's counters, and its speed, and what a round costs."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any, Self

from draftsmith.data.chat.template import ChatOptions
from draftsmith.decode.sequence import Request
from draftsmith.distill.endpoint import Endpoint, RowRefused
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate import llama_server
from draftsmith.evaluate.engine_costs import DrafterShape, EngineCosts
from draftsmith.evaluate.figures import bootstrap, interval, ratio
from draftsmith.formats.support import LLAMA_CPP
from draftsmith.progress import log, progress_bar, warn

_SAMPLE = re.compile(
    r"^(vllm|sglang|llamacpp):(spec_\w+?)(?:_total)?(?:\{(.*)\})? +([\d.e+]+)(?: +\d+)?$", re.MULTILINE
)
_POSITION = re.compile(r'\bposition="(\d+)"')
_ENGINES = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
_ROUNDS, _DRAFTED, _ACCEPTED = (f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens"))
_SGLANG_ROUNDS, _SGLANG_VERIFIED = "spec_verify_calls", "spec_num_draft_tokens"  # the second is a gauge
_CONCURRENCIES, _MOST_AT_ONCE = (1, 4, 16), 1024


@dataclass(frozen=True)
class _Counters:
    engine: str | None
    values: Counter[str]  # summed over the server's replicas
    by_position: Counter[int]
    verified: int  # by SGLang, in each round

    @classmethod
    def of(cls, endpoint: Endpoint) -> Self:
        engine, values, by_position, verified = None, Counter[str](), Counter[int](), 0
        for prefix, name, labels, text in _SAMPLE.findall(endpoint.metrics()):
            engine, value = _ENGINES[prefix], round(float(text))
            if name == f"{_ACCEPTED}_per_pos" and (position := _POSITION.search(labels)):
                by_position[int(position[1])] += value
            verified = max(verified, value * (name == _SGLANG_VERIFIED))
            values[name] += value
        return cls(engine, values, by_position, verified)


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
        if not all(1 <= each <= _MOST_AT_ONCE for each in concurrencies):
            raise DraftsmithError(f"--concurrency takes numbers from 1 to {_MOST_AT_ONCE:,}.")
        return None if endpoint is None else cls(endpoint, baseline, concurrencies or _CONCURRENCIES)

    def measure(self, requests: Sequence[Request], adapted: bool, subject: Subject | None) -> dict[str, Any]:
        """`adapted` says that the target is a LoRA adapter. With a `subject`, the rounds' costs are stored."""
        with ExitStack() as stack:
            urls = [url for url in (self.speculative, self.baseline) if url is not None]
            endpoints = [stack.enter_context(_opened(url, max(self.concurrencies), adapted)) for url in urls]
            found = _acceptance(endpoints[0], requests)
            if self.baseline is not None:
                _ask_each(endpoints[1], requests)  # so that both are warm, and have cached the same prefixes
                found["by_concurrency"] = [_race(endpoints, requests, each) for each in self.concurrencies]
            return found | (_stored_costs(endpoints, requests, found, subject) if subject else {})


def _stored_costs(
    endpoints: Sequence[Endpoint], requests: Sequence[Request], found: dict[str, Any], subject: Subject
) -> dict[str, Any]:
    """The keys that they add to what was `found`."""
    server, length, more = endpoints[0], found["num_speculative_tokens"], {}
    known = {"engine": found["engine"], "hardware": subject.hardware(server), "num_speculative_tokens": length}
    if found["engine"] == LLAMA_CPP:
        typical = sorted((each.prompt for each in requests), key=len)[len(requests) // 2]
        try:
            sweeps = llama_server.time_rounds(server, next(iter(endpoints[1:]), None), typical, length)
            known["file_type"] = llama_server.file_type(server)
        except (DraftsmithError, RowRefused) as reason:
            warn(f"The cost of a round was not measured: {reason}")
            return {}
        parts = [llama_server.costs_of(sweeps, length, bool(subject.drafter.block_size))]
        more["stops_early"] = any(drafted < length for each in sweeps for drafted, _ in each.rounds)
    elif "by_concurrency" in found:
        parts = [_whole_round(found, race, bool(subject.drafter.block_size)) for race in found["by_concurrency"]]
    else:
        log("The cost of a round was not measured: for this engine, that takes --baseline-endpoint too.")
        return {}
    costs = [EngineCosts(drafter=subject.drafter, **known, **each) for each in parts]
    for each in costs:
        each.save(subject.target)
    return more | {"costs": [asdict(each) for each in costs]}


def _whole_round(found: dict[str, Any], race: dict[str, Any], drafts_blocks: bool) -> dict[str, Any]:
    """What it costs beyond a plain step is shared evenly among the drafter's steps."""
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


def _ask(endpoint: Endpoint, request: Request) -> tuple[int, float]:
    """The answer's tokens and its seconds."""
    started = time.perf_counter()
    try:
        return endpoint.complete(request.prompt, request.sampling), time.perf_counter() - started
    except RowRefused as refusal:
        raise DraftsmithError(
            f"{endpoint.name} refused a prompt with {refusal}. Check its target and context."
        ) from None


def _ask_each(endpoint: Endpoint, requests: Sequence[Request]) -> int:
    """The tokens of the answers, each without its first, which comes from the prefill."""
    tokens = 0
    with progress_bar("Asking the engine") as show:
        for done, request in enumerate(requests, start=1):
            tokens += _ask(endpoint, request)[0] - 1
            show(done / len(requests), f"{done} prompts")
    return tokens


def _acceptance(endpoint: Endpoint, requests: Sequence[Request]) -> dict[str, Any]:
    """τ is the returned tokens over the rounds, as ours is. The engines' own differ in an answer's last round.

    There vLLM counts accepted tokens that it never returns, and llama.cpp counts no round if it had no room to draft.
    """
    before, tokens = _Counters.of(endpoint), _ask_each(endpoint, requests)
    after = _Counters.of(endpoint)
    if not after.engine:
        raise DraftsmithError(
            f"{endpoint.name} has no speculative-decoding counters. Start it with a drafter: vLLM without "
            "--disable-log-stats, SGLang with --enable-metrics, or llama-server with --metrics."
        )
    counted, by_position = after.values - before.values, after.by_position - before.by_position
    if drafts := counted[_SGLANG_ROUNDS]:
        counted.update({_DRAFTED: drafts * (after.verified - 1), _ACCEPTED: tokens - drafts})
    if not (drafts := drafts or counted[_ROUNDS]) or counted[_DRAFTED] <= 0:
        raise DraftsmithError(f"{endpoint.name} drafted nothing for these prompts. Check its drafter, and try again.")
    rounds = max(drafts, tokens - counted[_ACCEPTED])
    return {
        "url": endpoint.name,
        "engine": after.engine,
        "num_speculative_tokens": max(len(after.by_position), -(-counted[_DRAFTED] // drafts)),
        "rounds": rounds,
        "tokens": tokens,
        "drafted": counted[_DRAFTED],
        "accepted": counted[_ACCEPTED],
        "mean_accepted_length": tokens / rounds,
        "acceptance_rate": counted[_ACCEPTED] / counted[_DRAFTED],
        "cumulative_acceptance": [by_position[at] / rounds for at in sorted(after.by_position)],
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
                answers[side] += pool.map(_ask, [endpoints[side]] * concurrency, batch)
            show((wave + 1) / waves, f"{len(answers[0])} requests")
    ours, theirs = (concurrency * sum(n for n, _ in side) / sum(seconds for _, seconds in side) for side in answers)
    return {
        "batch_size": concurrency,
        "tokens_per_second": ours,
        "baseline_tokens_per_second": theirs,
        "speedup": ours / theirs,
        "interval": interval(ratio(*(ratio(*bootstrap(order, side)) for side in answers))),
    }
