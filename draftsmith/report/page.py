"""`report.html`: one file, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from draftsmith.evaluate.grid import Sweep, speed
from draftsmith.evaluate.prediction.cost_model import CostModel
from draftsmith.evaluate.results import Evaluation
from draftsmith.files import write_text
from draftsmith.progress import printable
from draftsmith.report import charts, tables
from draftsmith.report.verdict import conditions, on_skipped, remarks, verdict
from draftsmith.train.tracking.metrics import METRICS, read_metrics

REPORT = "report.html"
_SIZES = {"num_speculative_tokens": "draft length K", "tree_size": "tree size"}
_DEEPEST_SHOWN = 12


def write_report(folder: Path, results: Evaluation) -> None:
    environment = results.environment
    render(
        folder,
        verdict=verdict(results),
        subject=f"{results.drafter} for {results.target}: {conditions(results)}",
        remarks=remarks(results),
        commands=[],
        headline=tables.leading(results),
        charts=[*_evaluation_charts(results), *_training_charts(Path(results.drafter) / METRICS)],
        tables=[*tables.methods(results), *tables.breakdowns(results), *tables.latencies(results)],
        samples=results.samples,
        footer=f"{environment['hardware']}, threads: {environment['threads']}, "
        f"peak memory {results.peak_memory_bytes / 1e9:.1f} GB, torch {environment['torch']}, "
        f"draftsmith {environment['draftsmith']}. Brackets are 95% bootstrap intervals over prompts.",
    )


def write_sweep_report(sweep: Sweep) -> None:
    best = max(sweep.results, key=speed)
    kind = "is predicted to reach" if sweep.fixed["acceptance_only"] else "reaches"
    skipped = [remark for entry in sweep.results for remark in on_skipped(entry.get("skipped"))]
    render(
        sweep.folder,
        verdict=f"The best setting {kind} {speed(best):.2f}× the speed of plain decoding.",
        subject=f"{len(sweep.results)} settings for {best['target']}, on {best['prompts']} prompts",
        remarks=[*dict.fromkeys(skipped), "The fastest setting for each temperature, top-p and batch size:"],
        commands=[entry["flags"] for entry in sweep.recommended()],
        headline=[],
        charts=[*_sweep_charts(sweep), *_round_charts(best, "best setting")],
        tables=[tables.sweep_table(sweep)],
        samples=[],
        footer="Brackets are 95% bootstrap intervals over prompts.",
    )


def render(folder: Path, **content: Any) -> None:
    environment = Environment(
        loader=PackageLoader("draftsmith.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    write_text(folder / REPORT, environment.get_template("report.html.jinja").render(content))


def _round_charts(found: dict[str, Any], of: str = "") -> Iterator[charts.Chart]:
    drawn = []
    if found["conditional_acceptance"]:
        shares = (found[f"{kind}_acceptance"][:_DEEPEST_SHOWN] for kind in ("conditional", "cumulative"))
        drawn.append(charts.by_position(*shares))
    if found["seconds"]:
        drawn.append(charts.bars("Where the time goes", "seconds", found["seconds"]))
    for chart in drawn:
        chart.title += f" ({of})" if of else ""
        yield chart


def _evaluation_charts(results: Evaluation) -> Iterator[charts.Chart]:
    yield from _round_charts(results.to_dict())
    if len(results.by_category) > 1:
        lengths = {name: group["mean_accepted_length"] for name, group in results.by_category.items()}
        yield charts.bars("Tokens per round by category", "tokens per round", lengths, mark=1)
    if results.costs and results.chain and results.chain["conditional_acceptance"]:
        model = CostModel.measured(results)
        rates = [(model.tokens(length) - 1) / length for length in model.lengths]
        times = [model.time_per_token(length) for length in model.lengths]
        yield charts.by_length(
            "Fixed chains, as the cost model predicts them", "draft length K", model.lengths, rates, times
        )


def _training_charts(metrics: Path) -> Iterator[charts.Chart]:
    series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for entry in read_metrics(metrics):
        for key, value in entry.items():
            series[key].append((entry["step"], value))
    if "loss" in series:
        yield charts.curves("Training loss", {"loss": series["loss"]})
        prefix = "validation/acceptance_"
        depths = {key.replace(prefix, "depth "): points for key, points in series.items() if key.startswith(prefix)}
        yield charts.curves("Validation acceptance during training", depths)


def _sweep_charts(sweep: Sweep) -> Iterator[charts.Chart]:
    for key, unit in _SIZES.items():
        groups: defaultdict[tuple[str, float | None, int], list[dict[str, Any]]] = defaultdict(list)
        for result in sweep.results:
            if result[key] and speed(result):
                groups[result["drafter"], result["top_p"], result["batch_size"]].append(result)
        for (drafter, top_p, batch_size), group in groups.items():
            name = f"{drafter}, batch {batch_size}" + (f", top-p {top_p}" if top_p else "")
            coldest = min(cell["temperature"] for cell in group)
            line = sorted(
                (cell[key], cell["acceptance_rate"], 1 / speed(cell))
                for cell in group
                if cell["temperature"] == coldest
            )
            sizes, rates, times = zip(*line, strict=True)
            yield charts.by_length(f"{name}, temperature {coldest}", unit, sizes, rates, times)
            speedups = {(cell["temperature"], cell[key]): speed(cell) for cell in group}
            yield charts.heat_map(f"Speedup: {name}", unit, speedups)
