"""The report's charts, each as a picture that a page can embed."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from draftsmith.progress import printable

_GREEN, _BLUE, _GREY, _AMBER = "#1a7f52", "#2b6cb0", "#718096", "#b7791f"
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a category's name is only that
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
}
_WIDTH, _HEIGHT = 4.8, 3.1
_MOST_BARS = 24


@dataclass
class Chart:
    title: str
    uri: str = ""


@contextmanager
def _drawing(title: str, height: float = _HEIGHT) -> Iterator[tuple[Chart, Any]]:
    # The browser draws the text, so it does not matter that matplotlib's own font lacks a character.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        chart, figure, picture = Chart(title), Figure((_WIDTH, height), layout="constrained"), io.BytesIO()
        yield chart, figure.subplots()
        figure.savefig(picture, format="svg", metadata={"Date": None})
    chart.uri = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _label(text: str) -> str:
    return textwrap.shorten(printable(text), 1000)[-26:]


def by_position(conditional: Sequence[float], cumulative: Sequence[float]) -> Chart:
    with _drawing("Acceptance by draft position") as (chart, axes):
        positions = range(1, len(conditional) + 1)
        axes.bar(positions, cumulative, color=_GREEN, label="of all rounds")
        axes.plot(positions, conditional, "o-", color=_BLUE, label="if it was reached")
        axes.set(xlabel="position", ylim=(0, 1.18))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="upper center", ncols=2, borderaxespad=0)
    return chart


def bars(title: str, unit: str, values: Mapping[str, float], mark: float | None = None) -> Chart:
    shown = list(values.items())[:_MOST_BARS]
    with _drawing(title, max(1.6, 0.7 + 0.26 * len(shown))) as (chart, axes):
        drawn = axes.barh(range(len(shown)), [value for _, value in shown], color=_GREEN)
        axes.set_yticks(range(len(shown)), [_label(name) for name, _ in shown])
        axes.bar_label(drawn, fmt="%.2f", padding=3)
        axes.set(xlabel=unit, xmargin=0.15)
        axes.invert_yaxis()
        if mark is not None:
            axes.axvline(mark, color=_GREY, linestyle=":")
    return chart


def by_length(title: str, unit: str, lengths: Sequence[int], rates: Sequence[float], times: Sequence[float]) -> Chart:
    with _drawing(title) as (chart, axes):
        axes.plot(lengths, rates, "o-", color=_GREEN)
        axes.set(xlabel=unit, ylim=(0, 1), xticks=lengths)
        axes.set_ylabel("acceptance rate", color=_GREEN)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        right = axes.twinx()
        right.spines["right"].set_visible(True)
        right.plot(lengths, times, "s-", color=_AMBER)
        right.axhline(1, color=_GREY, linestyle=":")
        right.set_ylabel("time per token (plain = 1)", color=_AMBER)
        right.set_ylim(0, 1.15 * max(1, *times))
    return chart


def heat_map(title: str, unit: str, speedups: Mapping[tuple[float, int], float]) -> Chart:
    temperatures, lengths = (sorted(set(axis)) for axis in zip(*speedups, strict=True))
    table = [[speedups.get((temperature, length), float("nan")) for length in lengths] for temperature in temperatures]
    reach = max(0.3, *(abs(value - 1) for value in speedups.values())) * 1.6
    with _drawing(title, 1.0 + 0.5 * len(temperatures)) as (chart, axes):
        axes.pcolormesh(table, cmap="BrBG", vmin=1 - reach, vmax=1 + reach, edgecolors="white")
        axes.set_xticks([at + 0.5 for at in range(len(lengths))], map(str, lengths))
        axes.set_yticks([at + 0.5 for at in range(len(temperatures))], map(str, temperatures))
        axes.set(xlabel=unit, ylabel="temperature")
        for (temperature, length), value in speedups.items():
            place = lengths.index(length) + 0.5, temperatures.index(temperature) + 0.5
            axes.text(*place, f"{value:.2f}×", ha="center", va="center", fontsize=9)
    return chart


def curves(title: str, series: Mapping[str, Sequence[tuple[int, float]]], unit: str = "step") -> Chart:
    with _drawing(title) as (chart, axes):
        for name, points in series.items():
            axes.plot(*zip(*points, strict=True), label=name, marker="o" if len(points) < 30 else None, markersize=3)
        axes.set(xlabel=unit)
        axes.set_ylim(bottom=0)
        if len(series) > 1:
            axes.legend()
    return chart
