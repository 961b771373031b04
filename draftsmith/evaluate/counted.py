"""An evaluation that holds an engine's counts alone, because the target was not loaded to compare with."""

from typing import Any

from draftsmith.decode.model_pair import ModelPair
from draftsmith.decode.stats import Stats
from draftsmith.evaluate.cases import Cases
from draftsmith.evaluate.figures import UNTIMED, counts
from draftsmith.evaluate.machine import environment, peak_memory
from draftsmith.evaluate.results import Evaluation
from draftsmith.formats.seen import seen_in_training


def counted_by_the_engine(
    pair: ModelPair, name: str, cases: Cases, served: dict[str, Any], skipped: dict[str, Any]
) -> Evaluation:
    """The counters are totals, so there is no interval, and no figure for a group of prompts."""
    target, prompts, rounds = pair.target, [case.request.prompt for case in cases.pending], served["rounds"]
    accepted = tuple(filter(None, (round(share * rounds) for share in served["cumulative_acceptance"])))
    rejected = tuple(reached - passed for reached, passed in zip((rounds, *accepted), accepted, strict=False))
    drafted = (rounds,) * served["num_speculative_tokens"]
    total = Stats(rounds, served["drafted"], served["tokens"] - rounds, drafted, accepted, rejected)
    figures: dict[str, Any] = {"prompts": len(prompts), "turns": len(prompts), **counts(total), "repetition": 0.0}
    figures |= dict.fromkeys(UNTIMED) | {"intervals": {"mean_accepted_length": None, "speedup": None}}
    settings = cases.sampling.model_dump(mode="json") | pair.speculation.model_dump()
    values: dict[str, Any] = dict(
        target=target.identity.id,
        target_fingerprint=target.identity.fingerprint,
        drafter=name,
        settings=settings | {"batch_size": 1, "acceptance_only": True},
        environment=environment(target, "eager"),
        **figures,
        **dict.fromkeys(["identical", "perplexity", "drift", "chain", "costs"]),
        divergences=[],
        by_category={},
        by_context_length={},
        by_proposer={"drafter" if pair.drafter else "lookup": figures},
        served=served | {"alone": True},
        skipped=skipped | cases.skipped,
        peak_memory_bytes=peak_memory(target),
        seen_in_training=seen_in_training(pair.folder, prompts),
        samples=[],
    )
    return Evaluation(**values)
