"""One request on its way through the decoder."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from draftsmith.decode.calibration import Calibration
from draftsmith.decode.controller import Account
from draftsmith.decode.lookup import PromptLookup
from draftsmith.decode.sampling import distribution, draw, likeliest, penalised, uniform
from draftsmith.decode.settings import Sampling
from draftsmith.decode.stats import Stats
from draftsmith.decode.text import Transcript
from draftsmith.errors import DraftsmithError
from draftsmith.models.loading import Target
from draftsmith.models.model import Features

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()  # beside the target's own EOS ids
    keep_features: bool = False


class Generation:
    """The tokens of a request so far, and the rules that end it."""

    def __init__(self, request: Request, target: Target) -> None:
        self.request, self.sampling = request, request.sampling
        self.tokens = list(request.prompt)
        self.sources: list[str] = []  # who proposed each new token
        self.features: list[Features] = []  # at every token but the last, if they are kept
        self.stats = Stats()
        self.arrived = time.perf_counter()
        self.times: list[float] = []  # when each new token was ready
        self.finish_reason: FinishReason | None = None
        self.slot = -1
        self.cached = 0  # tokens of the prompt that did not have to be read
        self.lookup: PromptLookup | None = None
        self.calibration, self.account = Calibration(), Account()
        self.transcript = Transcript(target.tokenizer, request.prompt, self.sampling.stop)
        self._seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        self._stop_ids = target.eos_ids | request.stop_ids
        self._end = len(self.tokens) + min(self.sampling.max_new_tokens, room_after(request.prompt, target))

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def remaining(self) -> int:
        return self._end - len(self.tokens)

    @property
    def to_read(self) -> int:
        """The tokens to read before it joins the rounds. After a preemption the last one is left to a round."""
        return len(self.tokens) - bool(self.sources)

    @property
    def takes_likeliest(self) -> bool:
        return self.sampling.greedy and self.sampling.repetition_penalty == 1

    def scores(self, logits: Tensor, drafted: Sequence[int]) -> Tensor:
        """The logits after this sequence and then `drafted`, with the repetition penalty."""
        penalty = self.sampling.repetition_penalty
        return logits if penalty == 1 else penalised(logits, penalty, {*self.tokens, *drafted})

    def distribution(self, logits: Tensor, drafted: Sequence[int]) -> Tensor:
        return distribution(self.scores(logits, drafted)[None], self.sampling)[0]

    def chance(self, drafted: Sequence[int], purpose: str) -> float:
        return uniform(self._seed, len(self.sources) + len(drafted), purpose)

    def extend(self, tokens: Sequence[int], sources: Sequence[str]) -> int:
        """Append tokens up to the first that ends the answer, and return how many that was."""
        for count, (token, source) in enumerate(zip(tokens, sources, strict=True), start=1):
            self.tokens.append(token)
            self.sources.append(source)
            self.transcript.add(token)
            if token in self._stop_ids or self.transcript.stopped or not self.remaining:
                self.transcript.close()
                self.finish_reason = "stop" if token in self._stop_ids or self.transcript.stopped else "length"
                return count
        return len(tokens)


def choose(
    generations: Sequence[Generation],
    drafted: Sequence[Sequence[int]],
    logits: Tensor,  # [sequences, vocabulary]
) -> list[int]:
    """The token that plain decoding picks after each sequence and its drafted tokens. Like settings go together."""
    groups: dict[tuple[float, int, float], list[int]] = {}
    for row, each in enumerate(generations):
        groups.setdefault((each.sampling.temperature, each.sampling.top_k, each.sampling.top_p), []).append(row)
    tokens: dict[int, int] = {}
    for rows in groups.values():
        sampling = generations[rows[0]].sampling
        scores = torch.stack([generations[row].scores(logits[row], drafted[row]) for row in rows])
        if sampling.greedy:
            chosen = likeliest(scores)
        else:
            chances = [generations[row].chance(drafted[row], "target") for row in rows]
            chosen = draw(distribution(scores, sampling), chances)
        tokens.update(zip(rows, chosen, strict=True))
    return [tokens[row] for row in range(len(generations))]


def fits(prompt: Sequence[int], target: Target) -> bool:
    return bool(prompt) and (target.context_length is None or len(prompt) < target.context_length)


def room_after(prompt: Sequence[int], target: Target) -> int:
    """How many tokens the target's context has left after `prompt`."""
    if not prompt:
        raise DraftsmithError("The prompt is empty. Give some text to continue.")
    if not 0 <= min(prompt) <= max(prompt) < target.lm.vocab_size:
        raise DraftsmithError(
            f"The prompt has an unknown token. Token ids must be from 0 to {target.lm.vocab_size - 1}."
        )
    if not fits(prompt, target):
        raise DraftsmithError(
            f"The prompt has {len(prompt):,} tokens, and the context of {target.identity.id} holds "
            f"{target.context_length:,}, the answer included. Shorten the prompt."
        )
    return (target.context_length or 2**31) - len(prompt)
