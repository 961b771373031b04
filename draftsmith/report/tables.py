"""Results as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftsmith.evaluate.comparison import Comparison
from draftsmith.evaluate.grid import Sweep, speed
from draftsmith.evaluate.results import Evaluation
from draftsmith.progress import with_interval
from draftsmith.report.verdict import PROPOSERS


@dataclass(frozen=True)
class Table:
    """The first column holds names, and the others figures."""

    headings: list[str]
    rows: list[list[str]]


def _of_groups(heading: str, groups: Mapping[str, Mapping[str, Any]], timed: bool) -> Table:
    rows = [
        [
            name,
            with_interval(group["mean_accepted_length"], group["intervals"]["mean_accepted_length"]),
            f"{group['acceptance_rate']:.0%}",
            f"{group['tokens_per_second'] or 0:.1f}",
            with_interval(group["speedup"], group["intervals"]["speedup"], "×"),
        ]
        for name, group in groups.items()
    ]
    width = 5 if timed else 3
    return Table([heading, "tokens/round", "accepted", "tokens/s", "speedup"][:width], [row[:width] for row in rows])


def methods(results: Evaluation) -> list[Table]:
    """Those that the run chose among, if it did."""
    headings = ["briefly trained", "steps", "tokens/round as a chain", "best chain", "predicted speedup"]
    formats = {"method": "{}", "steps": "{:,}", "mean_accepted_length": "{:.2f}"}
    formats |= {"num_speculative_tokens": "{}", "predicted_speedup": "{:.2f}×"}
    found = (results.training or {}).get("methods") or []
    standings = [{**standing, "method": standing.get("sibling") or standing["method"]} for standing in found]
    rows = [[form.format(standing[key]) for key, form in formats.items()] for standing in standings]
    return [Table(headings, rows)] if rows else []


def leading(results: Evaluation) -> list[Table]:
    """What the engine did or would do comes first, and then our own decoder."""
    timed = results.served.get("by_concurrency") if results.served else None
    engine = [_served(timed)] if timed else [predicted(results.deployment)] if results.deployment else []
    return [*engine, _by_proposer(results), *_by_images(results), *_by_context(results)]


def _by_images(results: Evaluation) -> list[Table]:
    if not results.by_images:
        return []
    groups = {f"{name} ({group['turns']})": group for name, group in results.by_images.items()}
    table = _of_groups("the drafter alone" if "drafter" in results.by_proposer else "", groups, bool(results.seconds))
    if results.seconds:  # An image can take longer to read than its answer takes to write.
        table.headings.append("with the prefill")
        for row, group in zip(table.rows, groups.values(), strict=True):
            row.append(with_interval(group.get("speedup_with_prefill"), None, "×"))
    return [table]


def _by_context(results: Evaluation) -> list[Table]:
    if not (found := results.by_context) or len(found["points"]) < 2:
        return []
    gain = found["points"][0]["mean_accepted_length"] - 1
    rows = [
        [
            f"{point['prompt_tokens']:,} ({point['prompts']})",
            with_interval(point["mean_accepted_length"], point["interval"]),
            f"{(point['mean_accepted_length'] - 1) / gain:.0%}" if gain else "",
        ]
        for point in found["points"]
    ]
    return [
        Table(["prompt tokens, with earlier turns", f"tokens/round, chain of {found['length']}", "gain kept"], rows)
    ]


def predicted(deployment: Mapping[str, Any]) -> Table:
    rows = [
        [
            str(load["batch_size"]),
            str(load["num_speculative_tokens"]) + (f", p-min {p:g}" if (p := load.get("min_probability")) else ""),
            f"{load['mean_accepted_length']:.2f}",
            f"{load['predicted_speedup']:.2f}×",
        ]
        for load in sorted(deployment["by_concurrency"], key=lambda load: load["batch_size"])
    ]
    return Table(["concurrent requests", "best chain", "tokens/round", "predicted speedup"], rows)


def _served(timed: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        [
            str(race["batch_size"]),
            *(f"{race[key]:,.1f}" for key in ("baseline_tokens_per_second", "tokens_per_second")),
            with_interval(race["speedup"], race["interval"], "×"),
        ]
        for race in timed
    ]
    return Table(["concurrent requests", "plain tokens/s", "speculative tokens/s", "speedup in the engine"], rows)


def _by_proposer(results: Evaluation) -> Table:
    groups = {PROPOSERS[name]: group for name, group in results.credited["by_proposer"].items()}
    baseline = next(iter(groups.values()), results.to_dict())["baseline_tokens_per_second"]
    place = "in the engine" if results.is_the_engines else "in Draftsmith's decoder"
    table = _of_groups(place if results.deployment or results.served else "", groups, bool(baseline))
    plain = [] if not baseline else [["plain decoding", "1.00", "", f"{baseline:.1f}", "1.00×"]]
    return Table(table.headings, plain + table.rows)


def breakdowns(results: Evaluation) -> list[Table]:
    """By category and by the prompt's length, where there is more than one."""
    kinds = {"category": results.by_category, "prompt tokens": results.by_context_length}
    return [
        _of_groups(
            heading, {f"{name} ({group['turns']})": group for name, group in groups.items()}, bool(results.seconds)
        )
        for heading, groups in kinds.items()
        if len(groups) > 1
    ]


def latencies(results: Evaluation) -> list[Table]:
    if not (results.latency and results.baseline_latency):
        return []
    sides: tuple[Mapping[str, Any], ...] = results.baseline_latency, results.latency
    kinds = {
        "time_to_first_token": ("first token, ms", 1000),
        "time_per_output_token": ("per token, ms", 1000),
        "throughput": ("tokens/s of a request", 1),
    }
    rows = [
        [name, *(" / ".join(f"{value * scale:,.1f}" for value in (side[key] or {}).values()) for side in sides)]
        for key, (name, scale) in kinds.items()
    ]
    return [Table(["P50 / P95 / P99", "plain", "speculative"], rows)]


def sweep_table(sweep: Sweep) -> Table:
    headings = ["drafter", "draft", "temperature", "top-p", "batch", "tokens/round", "accepted"]
    rows = [
        [
            result["drafter"],
            (f"tree {result['tree_size']}" if result["tree_size"] else f"chain {result['num_speculative_tokens']}")
            + (" + lookup" if result["lookup"] else "")
            + ", sampled" * result.get("sampled_drafts", False),
            *(str(result[key] if result[key] is not None else "") for key in ("temperature", "top_p", "batch_size")),
            f"{result['mean_accepted_length']:.2f}",
            f"{result['acceptance_rate']:.0%}",
            with_interval(speed(result), result["intervals"]["speedup"], "×"),
        ]
        for result in sweep.results
    ]
    headings.append("predicted speedup" if sweep.fixed["acceptance_only"] else "speedup")
    if any(changes := [result.get("against_first") for result in sweep.results]):
        headings.append("tokens/round, less the first drafter's")
        for row, change in zip(rows, changes, strict=True):
            row.append(with_interval(change["difference"], change["interval"]) if change else "")
    return Table(headings, rows)


def compared(comparison: Comparison) -> Table:
    groups: dict[str, Mapping[str, Any]] = {"all": vars(comparison)}
    for kind, suffix in (
        (comparison.by_category, ""),
        (comparison.by_images, ""),
        (comparison.by_context_length, " prompt tokens"),
    ):
        groups |= {f"{name}{suffix} ({kind[name]['prompts']})": kind[name] for name in kind if len(kind) > 1}
    rows = [
        [name, f"{group['a']:.2f}", f"{group['b']:.2f}", with_interval(group["difference"], group["interval"])]
        for name, group in groups.items()
    ]
    return Table([f"tokens/round, chain of {comparison.length}", "A", "B", "B less A"], rows)
