"""Greedy acceptance of one or more drafters on the same prompts, with intervals. Nothing is timed, so it runs batched.

    python benchmarks/acceptance.py runs/medusa --data spec-bench-half.jsonl --limit 48 --tree-size 7
    python benchmarks/acceptance.py runs/before runs/after --data runs/after/heldout.jsonl --chain 1

Every later drafter is compared with the first. The intervals are 95% bootstrap intervals over prompts, and a
difference resamples the same prompts for both drafters.
"""

import argparse

import numpy as np

from draftsmith.data.source import Reader, Source, evenly_spaced
from draftsmith.decode.pairing import load_pairing
from draftsmith.decode.settings import Speculation
from draftsmith.evaluate.measure import requests_for
from draftsmith.evaluate.run import evaluation_sampling
from draftsmith.target.loading import Loading, Target

RESAMPLES = 10_000


def interval(estimates: np.ndarray, sign: str = "") -> str:
    """The estimate on the prompts as they are, followed by those on the resamples."""
    low, high = np.percentile(estimates[1:], [2.5, 97.5])
    return f"{estimates[0]:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--target")
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--chain", type=int)
    parser.add_argument("--tree-size", type=int)
    parser.add_argument("--lookup", action="store_true")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()

    rows = evenly_spaced(Reader(Source.from_string(given.data)), given.limit)
    picks = np.vstack([np.arange(len(rows)), np.random.default_rng(0).integers(len(rows), size=(RESAMPLES, len(rows)))])
    target: str | Target | None = given.target
    first: dict[str, np.ndarray] = {}
    for name in given.drafters:
        lookup = given.lookup or name == "ngram"
        speculation = Speculation(num_speculative_tokens=given.chain, tree_size=given.tree_size, lookup=lookup)
        pairing = load_pairing(target, name, speculation, Loading(device=given.device))
        target = pairing.target
        sampling = evaluation_sampling(pairing, {"temperature": 0.0, "max_new_tokens": given.max_new_tokens})
        stats = [each.stats for each in pairing.engine(given.batch_size).run(requests_for(pairing, rows, sampling))]
        counts = np.array(
            [[s.tokens, s.rounds, sum(s.accepted_by_position[:1]), sum(s.drafted_by_position[:1])] for s in stats]
        )
        tokens, rounds, accepted, drafted = counts[picks].sum(axis=1).T
        figures = {"tokens per round": tokens / rounds, "first position": accepted / drafted}
        print(f"{name}: {len(rows)} prompts, {rounds[0]:,} rounds", flush=True)
        for figure, estimates in figures.items():
            change = f", change {interval(estimates - first[figure], '+')}" if first else ""
            print(f"  {figure}: {interval(estimates)}{change}", flush=True)
        first = first or figures


if __name__ == "__main__":
    main()
