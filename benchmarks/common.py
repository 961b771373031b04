"""The arguments, prompts and intervals that the benchmarks share."""

import argparse
from collections.abc import Sequence

import numpy as np

from draftsmith.data.chat import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, Source, evenly_spaced
from draftsmith.decode.sequence import Generation
from draftsmith.evaluate.figures import bootstrap, interval

Pairs = Sequence[tuple[float, float]]  # by prompt: a numerator and a denominator


def arguments(description: str | None, limit: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="the prompts to measure on")
    parser.add_argument("--limit", type=int, default=limit, help="take this many evenly spaced rows")
    parser.add_argument("--longest-prompt", type=int, help="of those with at most this many tokens")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--device", default="auto")
    return parser


def prompt_rows(given: argparse.Namespace, chat: ChatFormat, limit: int | None = None) -> list[Row]:
    rows = list(Reader(Source.from_string(given.data)))
    if given.longest_prompt:
        rows = [row for row in rows if len(chat.first_prompt(row)) <= given.longest_prompt]
    return evenly_spaced(rows, limit or given.limit)


def estimates(pairs: Pairs) -> np.ndarray:
    """The ratio of the sums on the prompts as they are, and then on each resample."""
    return np.append(np.divide(*np.sum(pairs, axis=0)), np.divide(*bootstrap(range(len(pairs)), pairs)))


def shown(values: np.ndarray, form: str = ".2f") -> str:
    low, high = interval(values[1:]) or (values[0], values[0])
    return f"{values[0]:{form}} [{low:{form}}, {high:{form}}]"


def speed(answers: Sequence[Generation]) -> np.ndarray:
    return estimates([(each.stats.tokens, each.stats.decode_seconds) for each in answers])


def accepted_length(answers: Sequence[Generation]) -> np.ndarray:
    return estimates([(each.stats.tokens, each.stats.rounds) for each in answers])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
