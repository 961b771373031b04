"""One chain's acceptance and speedup in a serving engine, from recorded answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftsmith.decode.model_pair import ModelPair
from draftsmith.decode.sequence import Generation
from draftsmith.errors import DraftsmithError
from draftsmith.evaluate.headline import chain_counts, mean_context
from draftsmith.evaluate.prediction.cost_model import LONGEST, CostModel
from draftsmith.evaluate.prediction.deployment import Serving, samples_drafts, usual_hardware
from draftsmith.evaluate.prediction.engine_costs import DrafterShape, costs_for
from draftsmith.evaluate.prediction.roofline import Machine, Roofline
from draftsmith.evaluate.replay import Recording, Replayer, greedy_chain
from draftsmith.evaluate.sampled_drafts import SampledReplayer

_SLOTS = 24


class UnknownCosts(DraftsmithError):
    """Nothing was measured in the engine, and there is no data sheet to go by."""


def in_engine(
    pair: ModelPair, serving: Serving, recordings: Sequence[Recording], length: int
) -> tuple[list[Generation], dict[str, Any]]:
    """Return the answers as the engine's better rule drafts them, and the keys of a sweep's result that say so."""
    target, drafter, folder = pair.target, pair.drafter, pair.folder
    assert drafter and folder
    answers = Replayer(target, drafter, greedy_chain(length), _SLOTS).replay(recordings)
    chain, is_sampled = chain_counts(answers, {}, length, length), False
    if not recordings[0].request.sampling.greedy:
        drawn = SampledReplayer(target, drafter, length, _SLOTS).replay(recordings)
        sampled = chain_counts(drawn, {}, length, length)
        if is_sampled := samples_drafts(serving.engine, folder.method, chain | {"sampled": sampled}):
            answers, chain = drawn, sampled

    costs, basis = engine_costs(pair, serving, answers, length)
    speedup = chain["mean_accepted_length"] / CostModel.of(chain, costs).cost(length)
    return answers, {"predicted_speedup": speedup, "basis": basis, "sampled_drafts": is_sampled}


def engine_costs(
    pair: ModelPair, serving: Serving, answers: Sequence[Generation], longest: int
) -> tuple[Mapping[str, Any], str]:
    """Return the engine's measured costs for sequences like these, or else the roofline's, and what they rest on."""
    target, folder, load, found = pair.target, pair.folder, serving.batch_size or 1, None
    assert folder is not None
    roofline = Roofline.of(folder, target.source, target.loading.trust_remote_code)
    if hardware := serving.hardware or usual_hardware(serving.engine, target.lm.device, 1):
        machine = Machine.parse(hardware).holding(roofline.target)
        costs = roofline.costs(machine, load, mean_context(answers), max(LONGEST, longest))
        found = costs, f"the roofline of {machine.name}"
    shape, stored = DrafterShape.of(folder.method, roofline), serving.costs(target.identity.fingerprint)
    if not (known := costs_for(stored, shape, load, found[0] if found else None) or found):
        raise UnknownCosts(
            f"No costs are known for this engine at a batch size of {load}. Measure them with `draftsmith eval "
            "--endpoint`, or name a GPU with --hardware."
        )
    return known
