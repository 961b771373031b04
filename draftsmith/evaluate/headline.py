"""The figures that a verdict rests on. Answers that loop are easy to draft, and so are left out of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftsmith.decode.sequence import Generation
from draftsmith.decode.stats import Stats
from draftsmith.evaluate.figures import FEWEST_PROMPTS, bootstrap, counts, figures, interval, loops, ratio
from draftsmith.evaluate.prediction.stopping import Drafts, by_min_probability
from draftsmith.evaluate.trial import CHAIN, CHAINS, PLAIN, SAMPLED, Trial


def headline(trial: Trial, timed: bool, chains: Trial) -> dict[str, Any]:
    """`chains` is the trial that replayed the drafter's chain. Its answers may be longer, and show a loop sooner."""
    looping = {
        (case.row, case.turn) for case, answer in zip(chains.cases, chains.answers[PLAIN], strict=True) if loops(answer)
    }

    def not_looping(of: Trial) -> list[int]:
        """Return the indices of the answers that do not loop, or of all if they all do."""
        kept = [at for at, case in enumerate(of.cases) if (case.row, case.turn) not in looping]
        return kept or list(range(len(of.cases)))

    kept = not_looping(trial)
    rows = [trial.cases[at].row for at in kept]
    answers = {name: [found[at] for at in kept] for name, found in trial.answers.items() if name not in CHAINS}
    plain, gain = answers.pop(PLAIN), None
    by_proposer = {name: figures(rows, own, plain if timed else None) for name, own in answers.items()}
    if len(set(rows)) < FEWEST_PROMPTS:
        for group in by_proposer.values():
            group["speedup"] = group["intervals"]["speedup"] = None
    elif timed and "both" in answers:
        paired = figures(rows, answers["both"], answers["lookup"])
        gain = {"speedup": paired["speedup"], "interval": paired["intervals"]["speedup"]}
    return {
        "answers": len(chains.cases),
        "looping": len(looping),
        "by_proposer": by_proposer,
        "gain_over_lookup": gain,
        "chain": chain_figures(chains, not_looping(chains)),
    }


def chain_figures(trial: Trial, indices: Sequence[int]) -> dict[str, Any] | None:
    if CHAIN not in trial.setups:
        return None
    sampled = {"sampled": _replayed(trial, SAMPLED, indices)} if SAMPLED in trial.setups else {}
    return _replayed(trial, CHAIN, indices) | sampled


def _replayed(trial: Trial, name: str, indices: Sequence[int]) -> dict[str, Any]:
    chain = trial.setups[name]
    answers, rows = [trial.answers[name][at] for at in indices], [trial.cases[at].row for at in indices]
    lengths = bootstrap(rows, [(answer.stats.tokens, answer.stats.rounds) for answer in answers])
    return {
        **chain_counts(answers, trial.drafts, chain.speculation.num_speculative_tokens or 0, chain.longest),
        "prompts": len(set(rows)),
        "context": mean_context(answers),
        "intervals": {"mean_accepted_length": interval(ratio(*lengths))},
    }


def mean_context(answers: Sequence[Generation]) -> float:
    return sum(len(answer.tokens) + len(answer.request.prompt) for answer in answers) / (2 * len(answers))


def chain_counts(
    answers: Sequence[Generation], drafts: Mapping[Generation, Drafts], length: int, longest: int | None
) -> dict[str, Any]:
    """What the cost model needs of a replayed chain."""
    total = sum((answer.stats for answer in answers), Stats())
    accepted, rejected = (
        (*counted, *[0] * length) for counted in (total.accepted_by_position, total.rejected_by_position)
    )
    reached = total.rounds, *accepted
    # The rounds that came to a position and had no verdict there were cut short by the answer's end.
    room = [(accepted[at] + rejected[at]) / reached[at] if reached[at] else 1.0 for at in range(length)]
    return {
        "length": length,
        "longest": longest,
        **counts(total),
        "room_by_position": room,
        "by_min_probability": by_min_probability([drafts[answer] for answer in answers if answer in drafts]),
    }
