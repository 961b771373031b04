"""The figures that a verdict rests on. Answers that loop are easy to draft, and so are left out of them."""

from collections.abc import Sequence
from typing import Any

from draftsmith.decode.stats import Stats
from draftsmith.evaluate.figures import bootstrap, counts, figures, interval, loops, ratio
from draftsmith.evaluate.trial import CHAIN, PLAIN, Trial
from draftsmith.heads.base import Drafter


def headline(trial: Trial, timed: bool, chains: Trial) -> dict[str, Any]:
    """`chains` is the trial that replayed the drafter's chain."""
    kept = _not_looping(trial)
    rows = [trial.cases[at].row for at in kept]
    answers = {name: [found[at] for at in kept] for name, found in trial.answers.items() if name != CHAIN}
    plain, gain = answers.pop(PLAIN), None
    if timed and "both" in answers:
        paired = figures(rows, answers["both"], answers["lookup"])
        gain = {"speedup": paired["speedup"], "interval": paired["intervals"]["speedup"]}
    return {
        "answers": len(chains.cases),
        "looping": sum(map(loops, chains.answers[PLAIN])),
        "by_proposer": {name: figures(rows, each, plain if timed else None) for name, each in answers.items()},
        "gain_over_lookup": gain,
        "chain": chain_figures(chains, _not_looping(chains)),
    }


def chain_figures(trial: Trial, indices: Sequence[int]) -> dict[str, Any] | None:
    if not (CHAIN in trial.engines and (drafter := trial.engines[CHAIN].drafter)):
        return None
    answers, rows = [trial.answers[CHAIN][at] for at in indices], [trial.cases[at].row for at in indices]
    lengths = bootstrap(rows, [(each.stats.tokens, each.stats.rounds) for each in answers])
    return {
        "length": trial.engines[CHAIN].speculation.tree_size,
        **reach(drafter),
        "prompts": len(set(rows)),
        "context": sum(len(each.tokens) + len(each.request.prompt) for each in answers) / (2 * len(answers)),
        **counts(sum((each.stats for each in answers), Stats())),
        "intervals": {"mean_accepted_length": interval(ratio(*lengths))},
    }


def reach(drafter: Drafter) -> dict[str, Any]:
    """Which chains it can draft."""
    return {"longest": drafter.max_depth, "whole_block": bool(drafter.block_size)}


def _not_looping(trial: Trial) -> list[int]:
    """Or all, if all loop."""
    everything = range(len(trial.cases))
    return [at for at in everything if not loops(trial.answers[PLAIN][at])] or list(everything)
