"""The check of whole rounds: drafting, verifying, accepting and committing, as the decoder runs them on this device."""

import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Generation, Request
from draftsmith.decode.stats import Stats
from draftsmith.doctor.bench import Bench
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.packing import Packing
from draftsmith.models.checks.outcome import Check
from draftsmith.models.model import CausalLM
from draftsmith.options.decoding import Sampling, Speculation

ROUNDS, CAPTURED_ROUNDS = "A round of speculative decoding", "The capture of a round"

_PROMPT_TOKENS = 5, 17, 70  # Three prompts leave one row of a captured batch idle, which tests the padding.
_ANSWER_TOKENS, _NODES = 16, 8
_FEWEST_TOKENS_A_ROUND = 1.5


def check_rounds(bench: Bench) -> list[Check]:
    """The target drafts for itself, so that long paths through the trees are accepted and committed."""
    target, lm, executions = bench.target, bench.target.lm, []

    def problem() -> str | None:
        speculation = Speculation(tree_size=_NODES, lookup=False)
        engine = Engine(target, DraftModel(target, lm), speculation, slots=1 + len(_PROMPT_TOKENS))
        greedy = Sampling(temperature=0, max_new_tokens=_ANSWER_TOKENS)
        answers = engine.run([Request(bench.tokens(length), greedy) for length in _PROMPT_TOKENS])
        executions.append(engine.execution)
        if not all(_shortfall(lm, answer) <= lm.tolerance for answer in answers):
            return "chooses other tokens than one pass over the whole answer"
        accepted = sum((answer.stats for answer in answers), Stats()).mean_accepted_length
        return None if accepted >= _FEWEST_TOKENS_A_ROUND else "rejects the target's own drafts"

    rounds = Check.of(ROUNDS, problem).indispensable()
    if not (lm.capturable and executions):
        return [rounds]
    if executions == ["graph"]:
        return [rounds, Check(CAPTURED_ROUNDS, "passed")]
    return [rounds, Check(CAPTURED_ROUNDS, "failed", "raised an error, which the warning names")]


@torch.inference_mode()
def _shortfall(lm: CausalLM, answer: Generation) -> float:
    """How far the chosen tokens' logits lie below the highest, on average and in standard deviations.

    Rounding may choose either of two tokens that nearly tie, which adds almost nothing to this measure.
    """
    tokens, new = torch.tensor(answer.tokens, device=lm.device), len(answer.new_tokens)
    whole = Attention(AttentionMetadata(Packing([len(tokens) - 1], lm.device)))
    logits = lm.output(lm(tokens[:-1], whole).hidden[-new:]).float()
    chosen = logits.gather(1, tokens[-new:, None].to(logits.device))[:, 0]
    return float(((logits.amax(dim=1) - chosen) / logits.std(dim=1)).mean())
