"""Prefill: a chunk of some prompts goes through the target and the drafter, and a prompt that ends gets a token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftsmith.decode.proposals.drafting import Drafting
from draftsmith.decode.round import Round
from draftsmith.decode.sampling import Sampler, SamplingMode
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import TARGET
from draftsmith.models.attention.interface import KVCache
from draftsmith.models.attention.metadata import AttentionMetadata, Context
from draftsmith.models.attention.packing import Packing
from draftsmith.models.model import Features


def prefill(round_: Round, batch: Sequence[Generation], counts: Sequence[int]) -> Features:
    """Compute the next `counts` tokens of each sequence. Returns their packed features."""
    state, starts, device = round_.state, [each.prefilled for each in batch], round_.state.device
    slots = state.slots_of(batch)
    context = Context.of([each.pages for each in batch], starts, device, slots)
    metadata = AttentionMetadata(Packing(counts, device), context)
    tokens: list[int] = []
    for each, count in zip(batch, counts, strict=True):
        tokens += each.tokens[each.prefilled : each.prefilled + count]
        each.prefilled = each.fed = each.prefilled + count
    ending = [each for each in batch if each.prefilled == each.to_prefill]
    for each in ending:
        state.sampling.set(each.slot, each.sampling, each.seed, each.request.prompt, each.new_tokens)

    last = metadata.packing.starts[1:] - 1
    sampler = Sampler(state.sampling, SamplingMode.of([each.sampling for each in ending]), slots)

    def choose(logits: Tensor) -> Tensor:
        logits = sampler.biased(logits)
        return sampler.choose(sampler.penalised(logits) if sampler.mode.penalises else logits, metadata.positions[last])

    features, chosen = round_.verifier(slots, torch.tensor(tokens, device=device), metadata, choose, last)
    for each, token in zip(batch, chosen.tolist(), strict=True):
        if each.prefilled == len(each.tokens):  # a sequence that was preempted has its next token already
            each.extend([token], [TARGET])
            if each.sampling.penalises:
                state.sampling.seen[each.slot, each.tokens[-1]] += 2
    if round_.drafting:
        _feed(round_.drafting, batch, starts, round_.drafting.drafter.inputs(features).split(list(counts)))
    if ending:
        state.start(ending)
    return features


def _feed(drafting: Drafting, batch: Sequence[Generation], starts: Sequence[int], inputs: Sequence[Tensor]) -> None:
    """The drafter takes in all but a prompt's last position, which is the backlog that its first draft begins with."""
    drafter, state, device = drafting.drafter, drafting.state, drafting.state.device
    chunks = []
    for each, start, part in zip(batch, starts, inputs, strict=True):
        if each.prefilled == each.to_prefill:
            each.fed -= 1
            position, token = torch.tensor([[[each.fed]], [each.tokens[-1:]]], device=device)
            state.remember(state.slots_of([each]), position, token, part[-1:])
        stop = each.prefilled if drafter.lead else each.fed
        if tokens := each.tokens[start + 1 - drafter.lead : stop + 1 - drafter.lead]:
            chunks.append((each, start, tokens, part[: len(tokens)]))
    if chunks:
        fed, lengths, tokens_by_chunk, parts = zip(*chunks, strict=True)
        context = Context.of([each.pages for each in fed], lengths, device, state.slots_of(fed))
        cache = KVCache(drafting.pool, context, drafting.triton)
        joined = torch.tensor([token for chunk in tokens_by_chunk for token in chunk], device=device)
        drafter.prefill(joined, torch.cat(parts), cache.chain(Packing([len(part) for part in parts], device)))
