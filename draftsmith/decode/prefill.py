"""Prefill: run the target and the drafter on a chunk of some prompts, and sample a token for each prompt that ends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftsmith.data.images.tokens import with_placeholders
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
    state, starts, device = round_.state, [generation.prefilled for generation in batch], round_.state.device
    slots = state.slots_of(batch)
    context = Context.of([generation.pages for generation in batch], starts, device, slots)
    metadata = AttentionMetadata(Packing(counts, device), context)
    so_far = [
        generation.tokens[: start + count] for generation, start, count in zip(batch, starts, counts, strict=True)
    ]
    images, tokens = round_.verifier.images(slots, so_far, starts), list[int]()
    for generation, count in zip(batch, counts, strict=True):
        tokens += with_placeholders(generation.tokens[generation.prefilled : generation.prefilled + count])
        generation.prefilled = generation.draft_cache_length = generation.prefilled + count
    ending = [generation for generation in batch if generation.prefilled == generation.to_prefill]
    for generation in ending:
        state.sampling.set(
            generation.slot, generation.sampling, generation.seed, generation.request.prompt, generation.new_tokens
        )

    last = metadata.packing.starts[1:] - 1
    sampler = Sampler(state.sampling, SamplingMode.of([generation.sampling for generation in ending]), slots)

    def choose(logits: Tensor) -> Tensor:
        logits = sampler.biased(logits)
        return sampler.choose(sampler.penalised(logits) if sampler.mode.penalises else logits, metadata.positions[last])

    features, chosen = round_.verifier(slots, torch.tensor(tokens, device=device), metadata, choose, last, images)
    for generation, token in zip(batch, chosen.tolist(), strict=True):
        if generation.prefilled == len(generation.tokens):  # A preempted sequence already has its next token.
            generation.extend([token], [TARGET])
            if generation.sampling.penalises:
                state.sampling.seen[generation.slot, generation.tokens[-1]] += 2
    if round_.drafting:
        _feed(round_.drafting, batch, starts, round_.drafting.drafter.inputs(features).split(list(counts)))
    if ending:
        state.start(ending)
    return features


def _feed(drafting: Drafting, batch: Sequence[Generation], starts: Sequence[int], inputs: Sequence[Tensor]) -> None:
    """Feed the drafter the chunks. A prompt's last position goes into the backlog, where the first draft begins."""
    drafter, state, device = drafting.drafter, drafting.state, drafting.state.device
    # At position j a head reads token j + 1, and a draft model reads token j.
    chunks, offset = [], drafter.cache_offset
    for generation, start, part in zip(batch, starts, inputs, strict=True):
        if generation.prefilled == generation.to_prefill:
            generation.draft_cache_length -= 1
            newest = with_placeholders(generation.tokens[-1:])
            position, token = torch.tensor([[[generation.draft_cache_length]], [newest]], device=device)
            state.add_to_backlog(state.slots_of([generation]), position, token, part[-1:])
        stop = generation.prefilled if offset else generation.draft_cache_length
        first = max(start, generation.draft_start)
        if tokens := generation.tokens[first + 1 - offset : stop + 1 - offset]:
            chunks.append((generation, first, tokens, part[first - start :][: len(tokens)]))
    if chunks:
        generations, lengths, tokens_by_chunk, parts = zip(*chunks, strict=True)
        table = [generation.draft_pages or generation.pages for generation in generations]
        context = Context.of(table, lengths, device, state.slots_of(generations))
        cache = KVCache(drafting.pool, context, drafting.triton)
        own = [token for chunk in tokens_by_chunk for token in chunk]
        joined = torch.tensor(own if drafter.image_embeddings else with_placeholders(own), device=device)
        drafter.prefill(joined, torch.cat(parts), cache.chain(Packing([len(part) for part in parts], device)))
