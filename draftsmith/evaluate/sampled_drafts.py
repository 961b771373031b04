"""Replaying drafts that an engine samples from the drafter, and verifies as a block (Sun et al., arXiv 2403.10444).

A recorded answer y was drawn from the target's p, and so is what the engine would have written under any lossless
rule. Given y, the chance that the engine drafted and accepted its next i tokens is

    w_i = min(1, R_1, …, R_i),  where R_j = q(y_1) … q(y_j) / (p(y_1) … p(y_j)).

So one uniform number for each round decides how many are accepted, and the drafter is made to propose just those.
Engines sample q at the request's temperature, and apply none of its cuts or penalties.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftsmith.decode.sampling import ACCEPTANCE_DRAW, Sampler, SamplingMode, SamplingTensors
from draftsmith.decode.sequence import Generation
from draftsmith.decode.state import RoundBatch
from draftsmith.evaluate.replay import Recording, Replayer, greedy_chain
from draftsmith.heads.base import Drafter
from draftsmith.models.loading.target import Target

_ROWS_AT_ONCE = 128
_CERTAIN = 1e4  # a logit


class SampledReplayer(Replayer):
    """Replays answers that were sampled at a temperature above 0."""

    def __init__(self, target: Target, drafter: Drafter, length: int, slots: int) -> None:
        super().__init__(target, drafter, greedy_chain(length), slots)
        assert self.round.drafting is not None
        self.round.drafting.logits_hooks[:], self._log = [self._propose], None
        self._vocabulary = drafter.vocabulary
        self._log_ratio = torch.zeros(slots + 1, device=target.lm.device)  # log R of each slot's draft so far

    def _replay(self, recordings: Sequence[Recording]) -> list[Generation]:
        self._log_p = torch.cat([_log_probabilities(self.target, recording) for recording in recordings])
        return super()._replay(recordings)

    def _propose(self, batch: RoundBatch, depth: int, logits: Tensor) -> None:
        """Overwrite `logits` [batch, 1, draft vocabulary], so that the recorded token wins only if it is accepted."""
        following, vocabulary, lengths = self.recorded.following, self._vocabulary, batch.context.lengths
        places = (self.recorded.starts[batch.slots] + lengths + depth).clamp_max(len(following) - 1)
        columns = torch.searchsorted(vocabulary, following[places]).clamp_max(len(vocabulary) - 1)
        log_q = (logits[:, 0] / batch.sampler.temperature.clamp_min(1e-5)[:, None]).log_softmax(dim=1)
        log_q = log_q.gather(1, columns[:, None])[:, 0].masked_fill(
            vocabulary[columns] != following[places], -torch.inf
        )
        log_ratio = log_q - self._log_p[places] + (self._log_ratio[batch.slots] if depth else 0)
        self._log_ratio[batch.slots] = log_ratio
        # A draft ends at its first wrong token, which takes the minimum over the depths.
        accepted = batch.sampler.uniform(lengths, ACCEPTANCE_DRAW).log() <= log_ratio
        proposed = torch.where(accepted | (vocabulary[columns] != following[places]), columns, columns - 1)
        logits.zero_().scatter_(2, (proposed % len(vocabulary))[:, None, None], _CERTAIN)


@torch.inference_mode()
def _log_probabilities(target: Target, recording: Recording) -> Tensor:
    """[tokens − 1]: the log-probability with which each next token of the answer was drawn, and 0 in the prompt."""
    lm, request, known = target.lm, recording.request, len(recording.request.prompt)
    settings, answer = SamplingTensors(1, lm.vocab_size, lm.device), recording.tokens[known:]
    parts = [torch.zeros(known - 1, device=lm.device)]
    for start in range(0, len(answer), _ROWS_AT_ONCE):
        tokens = torch.tensor(answer[start : start + _ROWS_AT_ONCE], device=lm.device)
        settings.set(0, request.sampling, 0, request.prompt, answer[:start])
        sampler = Sampler(settings, SamplingMode.of([request.sampling]), torch.zeros_like(tokens))
        hidden = recording.features.hidden[known - 1 + start :][: len(tokens)]
        logits = sampler.biased(lm.output(hidden).to(lm.device))
        if sampler.mode.penalises:
            earlier = tokens.expand(len(tokens), -1)
            logits = sampler.penalised(logits, (earlier, torch.ones_like(earlier).tril(-1)))
        # Rounding can put a token that was drawn just beyond a cut.
        parts.append(sampler.distribution(logits).gather(1, tokens[:, None])[:, 0].clamp_min(1e-9).log())
    return torch.cat(parts)
