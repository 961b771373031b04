"""The two exact acceptance rules. Each returns the accepted nodes and the target's own token after them."""

from torch import Tensor

from draftsmith.decode.sampling import draw
from draftsmith.decode.sequence import Generation
from draftsmith.decode.tree import Draft


def verify(
    generation: Generation,
    draft: Draft,
    logits: Tensor,  # [nodes, vocabulary]
    likeliest: list[int],  # the argmax of each row
) -> tuple[list[int], int]:
    if draft.sampled_from is not None:
        return _accept_by_ratio(generation, draft, draft.sampled_from, logits)
    return _follow_matches(generation, draft, logits, likeliest)


def _follow_matches(
    generation: Generation, draft: Draft, logits: Tensor, likeliest: list[int]
) -> tuple[list[int], int]:
    """For chosen candidates: pick the target's token as plain decoding would, and go on if a child holds it."""
    sampling = generation.sampling
    path: list[int] = []
    node = 0
    while True:
        drafted = [draft.tokens[step] for step in path]
        if not sampling.greedy:
            token = draw(generation.distribution(logits[node], drafted), generation.chance(drafted, "target"))
        elif sampling.repetition_penalty != 1:
            token = int(generation.scores(logits[node], drafted).argmax())
        else:
            token = likeliest[node]
        if (child := draft.child(node, token)) is None:
            return path, token
        path.append(node := child)


def _accept_by_ratio(generation: Generation, draft: Draft, qs: list[Tensor], logits: Tensor) -> tuple[list[int], int]:
    """For a chain drawn from q: accept with chance min(1, p/q), or else draw from the residual max(0, p − q).

    Leviathan et al., arXiv 2211.17192, and Chen et al., arXiv 2302.01318.
    """
    node = 0
    while True:
        drafted = draft.tokens[1 : node + 1]
        p = generation.distribution(logits[node], drafted)
        if node == len(qs):
            break
        q, token = qs[node].to(p.device), draft.tokens[node + 1]
        if generation.chance(drafted, "accept") * q[token] >= p[token]:
            residual = (p - q).clamp_min(0)
            p = residual if residual.any() else p  # only rounding can reject where p = q
            break
        node += 1
    return list(range(1, node + 1)), draw(p, generation.chance(drafted, "target"))
