"""Greedy acceptance before and after training, on the same recorded answers of up to 128 tokens.

    python benchmarks/acceptance.py runs/before runs/after --data runs/after/heldout.jsonl --chain 1

Every later drafter is compared with the first. The intervals are 95% bootstrap intervals over prompts, and a
difference resamples the same prompts for both drafters.
"""

import argparse

import numpy as np

from draftsmith.data.source import Source
from draftsmith.decode.pairing import load_pairing
from draftsmith.decode.settings import Speculation
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import bootstrap, interval
from draftsmith.evaluate.replay import Replayer, record
from draftsmith.evaluate.run import evaluation_sampling, read_rows
from draftsmith.target.loading import Loading


def shown(value: float, estimates: np.ndarray, sign: str = "") -> str:
    low, high = interval(estimates) or (value, value)
    return f"{value:{sign}.4f} [{low:{sign}.4f}, {high:{sign}.4f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--target")
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--chain", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()

    rows, speculation = (
        read_rows(Source.from_string(given.data), given.limit),
        Speculation(num_speculative_tokens=given.chain),
    )
    pairings = [load_pairing(given.target, given.drafters[0], speculation, Loading(device=given.device))]
    target = pairings[0].target
    pairings += [load_pairing(target, name, speculation, target.loading) for name in given.drafters[1:]]
    sampling = evaluation_sampling(pairings[0], {"temperature": 0.0, "max_new_tokens": 128})
    requests = [case.request for case in Cases(target, pairings[0].chat, rows, sampling, turns=1).pending]
    taps = sorted({tap for pairing in pairings if pairing.drafter for tap in pairing.drafter.taps})
    recordings = record(target, requests, taps, given.batch_size)

    first: dict[str, tuple[float, np.ndarray]] = {}
    for name, pairing in zip(given.drafters, pairings, strict=True):
        answers = Replayer(target, pairing.drafter, pairing.speculation, given.batch_size).replay(recordings)
        stats = [answer.stats for answer in answers]
        sums = {
            "tokens per round": [(each.tokens, each.rounds) for each in stats],
            "first position": [(sum(s.accepted_by_position[:1]), sum(s.drafted_by_position[:1])) for s in stats],
        }
        print(f"{name}: {len(rows)} prompts, {sum(each.rounds for each in stats):,} rounds", flush=True)
        for figure, pairs in sums.items():
            value, estimates = np.divide(*np.sum(pairs, axis=0)), np.divide(*bootstrap(range(len(rows)), pairs))
            before, before_estimates = first.setdefault(figure, (value, estimates))
            change = f", change {shown(value - before, estimates - before_estimates, '+')}"
            print(f"  {figure}: {shown(value, estimates)}{change if pairing is not pairings[0] else ''}", flush=True)


if __name__ == "__main__":
    main()
