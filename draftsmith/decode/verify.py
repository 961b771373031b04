"""The two exact acceptance rules. Each gives the accepted nodes and the target's own token after them."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from draftsmith.decode.sampling import draw, likeliest
from draftsmith.decode.sequence import Generation, choose
from draftsmith.decode.tree import Draft

Verdict = tuple[list[int], int]


def verify(
    generations: Sequence[Generation],
    drafts: Sequence[Draft],
    logits: Tensor,  # [the nodes of all drafts, vocabulary]
) -> list[Verdict]:
    starts = [0, *accumulate(map(len, drafts))]
    verdicts: dict[int, Verdict] = {}
    choices = likeliest(logits) if any(each.takes_likeliest for each in generations) else []
    for index, (generation, draft) in enumerate(zip(generations, drafts, strict=True)):
        rows = slice(starts[index], starts[index + 1])
        if draft.sampled_from is not None:
            verdicts[index] = _accept_by_ratio(generation, draft, draft.sampled_from, logits[rows])
        elif generation.takes_likeliest:
            verdicts[index] = follow(draft, choices[rows])

    # For chosen candidates: pick the target's token as plain decoding would, and go on if a child holds it. The
    # sequences go down their trees together, so the device is waited for once per depth.
    paths: dict[int, list[int]] = {index: [0] for index in range(len(drafts)) if index not in verdicts}
    while paths:
        drafted = [[drafts[index].tokens[node] for node in path[1:]] for index, path in paths.items()]
        here = logits[[starts[index] + path[-1] for index, path in paths.items()]]
        for index, token in zip(list(paths), choose([generations[at] for at in paths], drafted, here), strict=True):
            if (child := drafts[index].child(paths[index][-1], token)) is None:
                verdicts[index] = paths.pop(index)[1:], token
            else:
                paths[index].append(child)
    return [verdicts[index] for index in range(len(drafts))]


def follow(draft: Draft, choices: Sequence[int]) -> Verdict:
    """That same rule, where the target's token after every node is known already."""
    path, node = [], 0
    while (child := draft.child(node, choices[node])) is not None:
        path.append(node := child)
    return path, choices[node]


def _accept_by_ratio(generation: Generation, draft: Draft, qs: list[Tensor], logits: Tensor) -> Verdict:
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
    return list(range(1, node + 1)), draw(p[None], [generation.chance(drafted, "target")])[0]
