"""Prometheus metrics, under vLLM's names wherever it has the same figure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric

from draftsmith.decode.batching.scheduler import Scheduler
from draftsmith.decode.stats import Stats
from draftsmith.serve.guard import Guard, State

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 1.5, 2.5, 4, 6)]


@dataclass(frozen=True)
class _Labelled:
    """A registry's metrics, with `labels` added to every sample."""

    registry: CollectorRegistry
    labels: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            metric.samples = [sample._replace(labels=self.labels | sample.labels) for sample in metric.samples]
            yield metric


class Metrics:
    """The worker's thread writes the metrics, and the server's thread reads them."""

    def __init__(self, model_name: str, positions: int) -> None:
        self.positions = positions  # This many draft positions are listed even before any token there is accepted.
        self.totals = Stats()
        self._counts = 0, 0, 0
        self.registry = registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._labelled = _Labelled(registry, {"model_name": model_name})

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, buckets=[round(bound, 4) for bound in _SECONDS], registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, registry=registry)

        self.requests = Counter("draftsmith:requests", "Ended requests.", ["finished_reason"], registry=registry)
        self.tokens = Counter("vllm:generation_tokens", "Tokens written.", registry=registry)
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival, the queue included.")
        self.gaps = histogram("vllm:inter_token_latency_seconds", "Between two rounds of a request.")
        self.per_token = histogram("draftsmith:time_per_output_token_seconds", "That gap, shared by its tokens.")
        self.running = gauge("vllm:num_requests_running", "Requests that hold a slot.")
        self.waiting = gauge("vllm:num_requests_waiting", "Requests in the queue.")
        self.usage = gauge("vllm:kv_cache_usage_perc", "The share of pages that running requests hold.")
        self.kept = gauge("draftsmith:kv_cache_prefix_share", "The share that holds only cached prefixes.")
        self.free = gauge("draftsmith:kv_cache_free_share", "The share that is free.")
        self.fragmentation = gauge("draftsmith:kv_cache_fragmentation", "The share of pages in use that begin a gap.")
        self.hit_rate = gauge("draftsmith:prefix_cache_hit_rate", "The share of prompt tokens that were cached.")
        self.guard = gauge("draftsmith:latency_guard_state", "Speculation is on, off, or off for a check.", "state")
        self.trips = gauge("draftsmith:latency_guard_trips", "How often speculation was found to cause a breach.")

    def text(self) -> bytes:
        return generate_latest(self._labelled)

    def count_tokens(self, arrived: float, times: Sequence[float], known: int) -> None:
        """Record a step that gave a request the tokens after its first `known`. `times` says when each was ready."""
        count = len(times) - known
        self.tokens.inc(count)
        if not known:
            self.first_token.observe(times[0] - arrived)
            return
        self.gaps.observe(gap := times[-1] - times[known - 1])
        for _ in range(count):
            self.per_token.observe(gap / count)

    def look_at(self, scheduler: Scheduler, totals: Stats, guard: Guard | None) -> None:
        counts, blocks = scheduler.counts, scheduler.blocks
        self.totals, self._counts = totals, (counts.looked_up, counts.found, counts.preemptions)
        self.running.set(len(scheduler.running))
        self.waiting.set(len(scheduler.waiting))
        unheld = blocks.last_used[blocks.holders == 0]
        self.usage.set((blocks.held - 1) / (blocks.pages - 1))  # the null page is always held
        self.kept.set((unheld > 0).sum() / (blocks.pages - 1))
        self.free.set((unheld == 0).sum() / (blocks.pages - 1))
        self.fragmentation.set(scheduler.fragmentation)
        self.hit_rate.set(counts.found / max(1, counts.looked_up))
        for state in get_args(State):
            self.guard.labels(state).set(state == (guard.state if guard else "on"))
        self.trips.set(guard.trips if guard else 0)

    def collect(self) -> Iterator[Metric]:
        """The counters that the decoder keeps itself."""
        totals, (looked_up, found, preemptions) = self.totals, self._counts
        for name, text, value in (
            ("vllm:spec_decode_num_drafts", "Rounds with a draft.", sum(totals.drafted_by_position[:1])),
            ("vllm:spec_decode_num_draft_tokens", "Drafted tokens.", totals.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Accepted draft tokens.", totals.accepted),
            ("vllm:prefix_cache_queries", "Prompt tokens.", looked_up),
            ("vllm:prefix_cache_hits", "Prompt tokens that were cached.", found),
            ("vllm:num_preemptions", "How often a request had to give up its pages.", preemptions),
            ("draftsmith:draft_seconds", "Time spent drafting.", totals.draft_seconds),
            ("draftsmith:verify_seconds", "Time spent verifying.", totals.verify_seconds),
            ("draftsmith:prefill_seconds", "Time spent on prefill.", totals.prefill_seconds),
        ):
            yield CounterMetricFamily(name, text, value)
        accepted = totals.accepted_by_position
        family = CounterMetricFamily("vllm:spec_decode_num_accepted_tokens_per_pos", "From 0.", labels=["position"])
        for position, count in enumerate([*accepted, *[0] * (self.positions - len(accepted))]):
            family.add_metric([str(position)], count)
        yield family
