"""The arguments, prompts and intervals that the benchmarks share."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from draftsmith.data.chat.format import ChatFormat
from draftsmith.data.rows import Row
from draftsmith.data.source import Reader, Source, evenly_spaced
from draftsmith.decode.sequence import Generation
from draftsmith.distill.teacher import LocalTeacher
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import bootstrap, interval, ratio
from draftsmith.evaluate.replay import Recording, record
from draftsmith.models.loading.target import Target
from draftsmith.options.decoding import Sampling
from draftsmith.train.tracking.metrics import METRICS

Pairs = Sequence[tuple[float, float]]  # by prompt: a numerator and a denominator

SMALL_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def first_prompts(given: argparse.Namespace, chat: ChatFormat) -> list[list[int]]:
    return [chat.first_prompt(row) for row in prompt_rows(given, chat)]


def record_answers(
    given: argparse.Namespace, target: Target, chat: ChatFormat, taps: Sequence[int], batch_size: int
) -> list[Recording]:
    """The target's greedy answers to the first turns, with its features."""
    cases = Cases(target, chat, prompt_rows(given, chat), Sampling(max_new_tokens=given.max_new_tokens), turns=1)
    return record(LocalTeacher(target), [case.request for case in cases.pending], taps, batch_size)


def logged_steps(run: Path) -> list[dict[str, float]]:
    return [line for line in map(json.loads, (run / METRICS).read_text().splitlines()) if "loss" in line]


def estimates(pairs: Pairs) -> np.ndarray:
    """The ratio of the sums on the prompts as they are, and then on each resample."""
    return np.append(ratio(*np.sum(pairs, axis=0)), ratio(*bootstrap(range(len(pairs)), pairs)))


def shown(values: np.ndarray, form: str = ".2f") -> str:
    low, high = interval(values[1:]) or (values[0], values[0])
    return f"{values[0]:{form}} [{low:{form}}, {high:{form}}]"


def speed(answers: Sequence[Generation]) -> np.ndarray:
    return estimates([(each.stats.tokens, each.stats.decode_seconds) for each in answers])


def accepted_length(answers: Sequence[Generation]) -> np.ndarray:
    return estimates([(each.stats.tokens, each.stats.rounds) for each in answers])
