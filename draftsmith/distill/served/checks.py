"""Deciding whether a server runs the target, from its reply to one fixed question."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Self

import torch
from torch import Tensor

from draftsmith.distill.served.server import Question, Reply
from draftsmith.distill.served.shared_folder import BadServer
from draftsmith.models.loading.outline import FinalNorm
from draftsmith.models.loading.target import Target
from draftsmith.models.model import CausalLM
from draftsmith.progress import warn

_TEXT = "The lighthouse keeper counted 37 ships before dawn, wrote their names in a book, and then"
_PROMPT_TOKENS, _ANSWER_TOKENS, _LOGPROBS = 24, 16, 5
_AGREEING = 0.85  # The output layer must predict this share of the server's greedy tokens.
_LOGIT_NOISE = 0.01  # This is a share of the distance from the mean logit to the best.
# Between two batches of one server, a typical token's state moves by a percent or two. Between neighbouring layers,
# or from a model to its 4-bit copy, it moves by well over a tenth.
_SAME_STATES = 0.1
_PARALLEL = 0.9999  # Two states with at least this cosine are multiples of each other.

# A server's signature is its states for the fixed prompt, by layer. It tells servers apart that the other checks pass.
Signature = dict[int, Tensor]


def probe(target: Target) -> Question:
    settings = {"temperature": 0.0, "repetition_penalty": 1.0, "ignore_eos": True, "logprobs": _LOGPROBS}
    return Question(target.tokenizer.encode(_TEXT)[:_PROMPT_TOKENS], _ANSWER_TOKENS, settings, with_answer=True)


def signature_of(question: Question, reply: Reply) -> Signature:
    return {layer: states[: len(question.prompt)].float().clone() for layer, states in reply.states.items()}


def differing_layers(first: Mapping[int, Tensor], second: Mapping[int, Tensor]) -> list[int]:
    """Of the layers that both signatures have, return those whose states are not the same."""

    def agree(one: Tensor, other: Tensor) -> bool:
        return one.shape == other.shape and bool(((one - other).norm(dim=1) / one.norm(dim=1)).median() < _SAME_STATES)

    return [layer for layer in sorted(first.keys() & second.keys()) if not agree(first[layer], second[layer])]


@dataclass(frozen=True)
class _Fit:
    """How well our final norm and output layer reproduce a server's choices."""

    missed: int  # This counts the server's greedy tokens that are not our best, to within rounding.
    scale: float  # The server's logits are this multiple of ours.
    error: float  # This is the error in its log-probabilities, in units of what rounding explains.
    scaled_error: float  # This is the same after our logits are multiplied by `scale`.

    @classmethod
    def of(cls, lm: CausalLM, reply: Reply) -> Self:
        served = reply.states[max(reply.states)][-len(reply.tokens) :]
        states = served.to(lm.device, lm.dtype)
        logits = lm.output(lm.final_norm(states) if lm.final_norm else states).cpu()
        best, last_bit = logits.amax(dim=1), max(torch.finfo(dtype).eps for dtype in (served.dtype, lm.dtype))
        noise = _LOGIT_NOISE * (best - logits.mean(dim=1)) + last_bit * best.abs()
        chosen = logits.gather(1, torch.tensor(reply.tokens)[:, None])[:, 0]
        missed = int((~(best - chosen <= noise)).sum())

        # Differences between log-probabilities are differences between logits, however the server normalises them.
        gaps = [
            (float(row[token] - row[other]), step[token] - step[other])
            for row, step in zip(logits, reply.logprobs, strict=False)
            for token, other in product(step, sorted(step, key=step.__getitem__)[-1:])
        ]
        if not gaps:
            return cls(missed, 1.0, 0.0, 0.0)
        ours, theirs = torch.tensor(gaps).T
        scale = float(ours @ theirs / (ours @ ours))
        errors = (ours - theirs, ours - theirs / scale)
        return cls(missed, scale, *(float(2 * error.square().mean().sqrt() / noise.mean()) for error in errors))


@torch.no_grad()
def examine(target: Target, question: Question, reply: Reply) -> None:
    """Raise `BadServer` unless the states could be the target's. This also settles the kind of an unknown norm."""
    lm = target.lm
    if not all(0 <= token < lm.vocab_size for step in (reply.tokens, *reply.logprobs) for token in step):
        raise BadServer("answers with tokens that the target does not have, so it serves another model")
    if not all(states.isfinite().all() for states in reply.states.values()):
        raise BadServer("writes hidden states that are not finite, as a model does that overflows in float16")
    fit = _settle_norm(lm, norm, reply) if isinstance(norm := lm.final_norm, FinalNorm) else _Fit.of(lm, reply)
    steps, cause = len(reply.tokens), f"so it serves another model, or its last layer is not {max(reply.states)}"
    if fit.missed > (1 - _AGREEING) * steps:
        raise BadServer(
            f"chose {fit.missed} of {steps} greedy tokens that the target's output layer does not predict from its "
            f"last hidden states, {cause}"
        )
    if not fit.error <= 1:
        if not (isinstance(norm, FinalNorm) and fit.scaled_error <= 1):
            raise BadServer(f"gives other probabilities than the target's output layer does from its states, {cause}")
        warn(
            f"The server's logits are {fit.scale:.3g} times those that the target's config implies. To train on its "
            f"real distribution, divide train.teacher_temperature by {fit.scale:.3g}."
        )
    _examine_taps(lm, question, signature_of(question, reply))


def _settle_norm(lm: CausalLM, norm: FinalNorm, reply: Reply) -> _Fit:
    fits = {}
    for kind in product((False, True), (0.0, 1.0)):
        norm.centred, norm.offset = kind
        fits[kind] = _Fit.of(lm, reply)
    # Of the kinds that fit, the commonest wins, so that rounding cannot make two ranks choose differently.
    fitting = [kind for kind, fit in fits.items() if fit.missed <= (1 - _AGREEING) * len(reply.tokens)]
    exact, scaled = ([kind for kind in fitting if getattr(fits[kind], key) <= 1] for key in ("error", "scaled_error"))
    norm.centred, norm.offset = kind = next(iter([*exact, *scaled, *fitting, *fits]))
    return fits[kind]


def _examine_taps(lm: CausalLM, question: Question, signature: Signature) -> None:
    """Without the target's layers, only the first layer's input can be recognised: it is the embedding."""

    def parallel(one: Tensor, other: Tensor) -> bool:
        return bool(torch.cosine_similarity(one, other).min() >= _PARALLEL)

    if 0 not in signature:
        embedded = lm.embed(torch.tensor(question.prompt, device=lm.device)).float().cpu()
        if parallel(signature[lowest := min(signature)], embedded):
            raise BadServer(f"writes the embeddings, which are layer 0, where layer {lowest} should be")
    for lower, upper in pairwise(sorted(signature)):
        if torch.equal(signature[lower], signature[upper]) or not signature[lower].any():
            raise BadServer(f"writes no states of its own for layer {lower}")
