"""One request on its way through the decoder."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from draftsmith.data.images.tokens import occurrences, with_placeholders
from draftsmith.decode.logprobs import Logprob
from draftsmith.decode.proposals.calibration import no_evidence
from draftsmith.decode.proposals.lookup import PromptLookup
from draftsmith.decode.sampling import NOT_FINITE
from draftsmith.decode.stats import Stats
from draftsmith.decode.text import Transcript
from draftsmith.errors import DraftsmithError
from draftsmith.models.checks.support import non_finite_logits
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()  # in addition to the target's own EOS ids
    keep_features: bool = False
    spells_special: bool = False  # whether its text keeps special tokens, for a parser


class Generation:
    """The tokens of a request so far, and the rules that end it."""

    def __init__(self, request: Request, target: Target) -> None:
        request.sampling.require_known_tokens(target.lm.vocab_size)
        self.request, self.sampling = request, request.sampling
        self.tokens = list(request.prompt)
        self._images = [(found.places[0], found.places[-1]) for found in occurrences(self.tokens)]
        self.sources: list[str] = []  # who proposed each new token
        self.features: list[Features] = []  # if requested: on the host, for every token but the last
        self.logprobs: list[Logprob] = []  # if requested: one for each new token
        self.stats = Stats()
        self.arrived = time.perf_counter()
        self.times: list[float] = []  # when each new token was ready
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.cached = 0  # tokens of the prompt that needed no prefill
        self.lookup: PromptLookup | None = None
        self.evidence = no_evidence()  # for calibrating its drafts
        self.transcript = Transcript(target.tokenizer, request.prompt, self.sampling.stop, request.spells_special)
        self.seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        self.end = len(self.tokens) + min(self.sampling.max_new_tokens, remaining_context(request.prompt, target))
        self._stop_ids = request.stop_ids | (frozenset() if self.sampling.ignore_eos else target.eos_ids)
        self._not_finite = non_finite_logits(target.identity.id, target.lm.dtype)

        # The engine and the scheduler keep the rest.
        self.slot = -1
        self.pages: list[int] = []
        self.draft_pages: list[int] = []  # A windowed drafter has its own, and reads nothing before `draft_start`.
        self.draft_start = 0
        self.hashes: list[bytes] = []  # one for each full page
        self.prefilled, self.to_prefill = 0, len(self.tokens)
        self.draft_cache_length = 0  # the positions that the drafter has read, or the target if there is no drafter
        self.overflows = 0  # the rounds in which a draft made its logits overflow
        self.plain_rounds = 0  # the plain steps that it must take before it is given a draft again

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def remaining(self) -> int:
        return self.end - len(self.tokens)

    @property
    def backlog(self) -> int:
        """The positions that the target has computed and the drafter has not."""
        return len(self.tokens) - 1 - self.draft_cache_length

    def chunk(self, allowance: int) -> int:
        """Return how many tokens to prefill next. They never end inside an image, or just before one.

        So an image is encoded once, its tokens can all see each other, and a head can read each one's successor.
        """
        end = self.prefilled + allowance
        for first, last in self._images:
            end = last + 1 if first <= end <= last else end
        return min(end, self.to_prefill) - self.prefilled

    def extend(self, tokens: Sequence[int], sources: Sequence[str]) -> int:
        """Append tokens up to the first that ends the answer, and return how many that was."""
        for count, (token, source) in enumerate(zip(tokens, sources, strict=True), start=1):
            if token == NOT_FINITE:
                self.fail(self._not_finite)
                return count - 1
            self.tokens.append(token)
            self.sources.append(source)
            self.transcript.add(token)
            if token in self._stop_ids or self.transcript.stopped or not self.remaining:
                self.transcript.close()
                self.finish_reason = "stop" if token in self._stop_ids or self.transcript.stopped else "length"
                return count
        return len(tokens)

    def fail(self, message: str) -> None:
        self.transcript.close()
        self.finish_reason, self.error = "error", message


def fits(prompt: Sequence[int], target: Target) -> bool:
    return bool(prompt) and (target.context_length is None or len(prompt) < target.context_length)


def remaining_context(prompt: Sequence[int], target: Target) -> int:
    """How many tokens the target's context has left after `prompt`."""
    if not prompt:
        raise DraftsmithError("The prompt is empty. Give some text to continue.")
    if not 0 <= min(plain := with_placeholders(prompt)) <= max(plain) < target.lm.vocab_size:
        raise DraftsmithError(
            f"The prompt has an unknown token. Token ids must be from 0 to {target.lm.vocab_size - 1}."
        )
    if not fits(prompt, target):
        raise DraftsmithError(
            f"The prompt has {len(prompt):,} tokens, and the context of {target.identity.id} holds "
            f"{target.context_length:,}, the answer included. Shorten the prompt."
        )
    return (target.context_length or 2**31) - len(prompt)
