"""From logits to tokens, at every node of a batch at once. The settings apply in transformers' order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from draftsmith.data.images.tokens import with_placeholders
from draftsmith.options.decoding import Sampling

NOT_FINITE = -1  # stands for the token of a row whose logits are not finite
TARGET_DRAW, DRAFT_DRAW, ACCEPTANCE_DRAW = range(3)  # what a random number is for
_MIN_RANKED = 128  # Top-k ranks at least this many logits, so that all the usual values of k share one graph.
# Top-p resolves the logits within 32 of the largest into 4,096 × 4,096 steps, about as finely as float32 does.
_DIGIT_BITS, _RESOLVED = 12, 32.0

# On a CPU, numpy's argmax is over ten times as fast as torch's. As an operator it can still be recorded.
_kernels = torch.library.Library("draftsmith_sampling", "DEF")
_kernels.define("argmax(Tensor rows) -> Tensor")
_kernels.impl("argmax", lambda rows: rows.argmax(1), "CompositeExplicitAutograd")
_kernels.impl("argmax", lambda rows: torch.from_numpy(rows.numpy().argmax(1)), "CPU")
likeliest = torch.ops.draftsmith_sampling.argmax.default


@dataclass(frozen=True, slots=True)
class SamplingMode:
    """The stages of sampling that a batch needs. A captured round is specialised to them."""

    samples: bool = False
    penalises: bool = False
    ranked: int = 0  # how many of a row's logits top-k must rank
    min_p: bool = False
    top_p_alone: bool = False  # whether some row has top-p with no top-k to narrow it
    biases: bool = False

    @classmethod
    def of(cls, batch: Sequence[Sampling]) -> Self:
        drawn = [sampling for sampling in batch if not sampling.greedy]
        top_k = max((sampling.top_k for sampling in drawn), default=0)
        return cls(
            samples=bool(drawn),
            penalises=any(sampling.penalises for sampling in batch),
            ranked=max(_MIN_RANKED, 1 << (top_k - 1).bit_length()) if top_k > 0 else 0,
            min_p=any(sampling.min_p for sampling in drawn),
            top_p_alone=any(sampling.top_p < 1 and sampling.top_k <= 0 for sampling in drawn),
            biases=any(sampling.biases for sampling in batch),
        )


class SamplingTensors:
    """The sampling settings of every slot's sequence, on the device."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        self.numbers = torch.ones(6, slots, device=device)
        self.integers = torch.zeros(2, slots, dtype=torch.long, device=device)
        # A greedy row's temperature is 0.
        (self.temperature, self.top_p, self.min_p), self.penalties = self.numbers[:3], self.numbers[3:]
        self.top_k, self.seed = self.integers
        # For each token: twice its count in the answer, plus 1 if it is in the prompt.
        self.seen = torch.zeros(slots, vocab_size, dtype=torch.int32, device=device)
        self.bias = torch.zeros(slots, 0, device=device)  # [slots, vocabulary], once a request has needed it

    def set(self, slot: int, sampling: Sampling, seed: int, prompt: Sequence[int], answer: Sequence[int] = ()) -> None:
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        numbers = 0 if sampling.greedy else sampling.temperature, sampling.top_p, sampling.min_p, *penalties
        key = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest(), signed=True)
        self.numbers[:, slot] = torch.tensor([min(number, 1e30) for number in numbers])
        self.integers[:, slot] = torch.tensor([min(max(sampling.top_k, 0), self.vocab_size), key])
        if sampling.penalises:
            seen = 2 * np.bincount(np.array(answer, dtype=int), minlength=self.vocab_size)
            seen[with_placeholders(prompt)] |= 1
            self.seen[slot] = torch.from_numpy(seen)
        if sampling.biases:
            if not self.bias.shape[1]:
                self.bias = torch.zeros_like(self.seen, dtype=torch.float32)
            bias = np.zeros(self.vocab_size, np.float32)
            bias[list(sampling.logit_bias)] = np.clip(list(sampling.logit_bias.values()), -1e30, 1e30)
            bias[[token for token in sampling.suppress_tokens if 0 <= token < self.vocab_size]] = -np.inf
            self.bias[slot] = torch.from_numpy(bias)
        elif self.bias.shape[1]:
            self.bias[slot] = 0

    def count(self, slots: Tensor, tokens: Tensor, real: Tensor) -> None:
        """Count `tokens` [batch, n] as part of the answers in `slots` [batch], where `real` [batch, n] is set."""
        self.seen.view(-1).index_add_(
            0, (slots[:, None] * self.vocab_size + tokens).flatten(), 2 * real.flatten().int()
        )


@dataclass(frozen=True, slots=True)
class Sampler:
    """Samples rows of logits, each under the settings of its slot."""

    settings: SamplingTensors
    mode: SamplingMode
    slots: Tensor  # [rows]

    def at(self, rows: Tensor) -> Self:
        return replace(self, slots=self.slots[rows])

    @property
    def temperature(self) -> Tensor:  # [rows]
        return self.settings.temperature[self.slots]

    def biased(self, logits: Tensor) -> Tensor:
        """Bias `logits` [rows, vocabulary]. This comes before the penalties, as in transformers and vLLM."""
        return logits + self.settings.bias[self.slots] if self.mode.biases else logits

    def penalised(
        self,
        logits: Tensor,  # [rows, vocabulary]
        drafted: tuple[Tensor, Tensor] | None = None,  # draft tokens [rows, n], and a mask of those before each row
    ) -> Tensor:
        """As in vLLM, the repetition penalty also counts the prompt's tokens, and the other two only the answer's."""
        settings, seen = self.settings, self.settings.seen[self.slots]
        if drafted is not None:
            seen.scatter_add_(1, drafted[0], 2 * drafted[1].int())
        repetition, presence, frequency = settings.penalties[:, self.slots, None]
        logits = torch.where(seen > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
        return logits - frequency * (seen >> 1) - presence * (seen > 1)

    def distribution(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary]: probabilities after temperature, top-k, top-p and min-p. Ties at a cut are kept."""
        temperature = self.temperature[:, None]
        logits = logits / temperature.masked_fill(temperature == 0, 1)
        if self.mode.ranked or self.mode.top_p_alone:
            top_k, top_p = self.settings.top_k[self.slots, None], self.settings.top_p[self.slots, None]
        if size := min(self.mode.ranked, logits.shape[1]):
            ranked = logits.topk(size).values
            kth = ranked.gather(1, (top_k - 1).clamp(0, size - 1))
            mass = ranked.masked_fill_(ranked < kth, -torch.inf).softmax(dim=1).cumsum(dim=1)
            last = ranked.gather(1, torch.searchsorted(mass, top_p).clamp_max(size - 1))
            cut = kth.maximum(last.masked_fill(top_p == 1, -torch.inf))
            logits.masked_fill_(logits < cut.masked_fill(top_k == 0, -torch.inf), -torch.inf)
        if self.mode.top_p_alone:
            logits.masked_fill_(_beyond_nucleus(logits, top_p.masked_fill(top_k > 0, 1)), -torch.inf)
        if self.mode.min_p:
            floor = logits.amax(dim=1, keepdim=True) + self.settings.min_p[self.slots, None].log()
            logits.masked_fill_(logits < floor, -torch.inf)
        return logits.softmax(dim=1)

    def uniform(self, positions: Tensor, purpose: int) -> Tensor:
        """Numbers in (0, 1] for `positions` [rows], by SplitMix64 of only the seed, the position and the purpose.

        As a result, neither batching nor rejected drafts can shift a draw, and the generator has no state to capture.
        """
        bits = self.settings.seed[self.slots] + (positions * 3 + purpose) * -0x61C8864680B583EB
        for shift, factor in (30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15):
            bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
        return ((bits >> 40) + (2**23 + 1)) / 2**24

    def draw(self, weights: Tensor, positions: Tensor, purpose: int) -> Tensor:
        """Draw a token for each row of `weights` [rows, vocabulary], which need not sum to 1, by inverse transform."""
        cumulative = weights.cumsum(dim=1)
        thresholds = cumulative[:, -1:] * self.uniform(positions, purpose)[:, None]
        drawn = torch.searchsorted(cumulative, thresholds).clamp_max(weights.shape[1] - 1)
        # Rounding in a GPU's parallel cumulative sum can select a token of zero weight, which must never be drawn.
        return torch.where(weights.gather(1, drawn)[:, 0] > 0, drawn[:, 0], likeliest(weights))

    def choose(
        self,
        logits: Tensor,  # [rows, vocabulary], biased and penalised already
        positions: Tensor,  # [rows]
        chain: tuple[Tensor, Tensor] | None = None,  # q [rows, vocabulary], and the tokens [rows] drawn from it
        sampled_rows: Tensor | None = None,  # [n]: in an eager batch of mixed requests, the rows that sample
    ) -> Tensor:
        """[rows]: the target's token, or NOT_FINITE. A draft token is accepted if it equals this, under either rule."""
        chosen = likeliest(logits)
        finite = logits.gather(1, chosen[:, None])[:, 0].abs() < torch.inf  # An argmax picks any NaN in its row.
        if sampled_rows is not None:
            parts = chain and (chain[0][sampled_rows], chain[1][sampled_rows])
            chosen[sampled_rows] = self.at(sampled_rows)._sampled(logits[sampled_rows], positions[sampled_rows], parts)
        elif self.mode.samples:
            chosen = torch.where(self.temperature > 0, self._sampled(logits, positions, chain), chosen)
        return torch.where(finite, chosen, NOT_FINITE)

    def _sampled(self, logits: Tensor, positions: Tensor, chain: tuple[Tensor, Tensor] | None) -> Tensor:
        p = self.distribution(logits)
        return self._rejection_sample(p, *chain, positions) if chain else self.draw(p, positions, TARGET_DRAW)

    def _rejection_sample(self, p: Tensor, q: Tensor, drafted: Tensor, positions: Tensor) -> Tensor:
        """Keep a token `drafted` from q with probability min(1, p/q), or else draw from the residual max(0, p − q).

        Where nothing was drafted, q is all zeros. Leviathan et al., arXiv 2211.17192; Chen et al., arXiv 2302.01318.
        """
        p_drafted, q_drafted = p.gather(1, drafted[:, None])[:, 0], q.gather(1, drafted[:, None])[:, 0]
        kept = (q_drafted > 0) & (self.uniform(positions, ACCEPTANCE_DRAW) * q_drafted <= p_drafted)
        residual = (p - q).clamp_min_(0)
        # Where p = q the residual is all zeros, yet rounding can still reject the token.
        residual = torch.where(residual.sum(dim=1, keepdim=True) > 0, residual, p)
        return torch.where(kept, drafted, self.draw(residual, positions, TARGET_DRAW))


def _beyond_nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    """[rows, vocabulary]: the tokens that `top_p` [rows, 1] cuts off, found by a radix selection and not by sorting.

    A logit's distance below the largest is written as a number of two digits. A histogram of the probability by the
    first digit shows in which of its bins the cut lies, and one of that bin by the second digit shows where.
    """
    base = 1 << _DIGIT_BITS
    gaps = (logits - logits.amax(dim=1, keepdim=True)).nan_to_num_(0)  # A row with NaN must still index in range.
    weights = gaps.exp()
    steps = gaps.mul_(-(base**2) / _RESOLVED).clamp_max_(base**2 - 1).long()

    def cumulative(digits: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), base).scatter_add_(1, digits, weights).cumsum(dim=1)

    first = steps >> _DIGIT_BITS
    mass = cumulative(first, weights)
    wanted = top_p * mass[:, -1:]
    coarse = torch.searchsorted(mass, wanted).clamp_max_(base - 1)
    before = pad(mass, (1, 0)).gather(1, coarse)
    within = cumulative(steps & (base - 1), weights.masked_fill_(first != coarse, 0))
    fine = torch.searchsorted(within, wanted - before).clamp_max_(base - 1)
    return steps > (coarse * base + fine).masked_fill_(top_p == 1, base**2)
