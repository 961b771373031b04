import torch

from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.base import Accepted, Node

TOKENS = [7 * index % 250 + 2 for index in range(14)]


@torch.no_grad()
def drafted_logits(folder, target):
    """[3, draft vocabulary]: a chain after the first 11 tokens, forced along the others."""
    drafter = DrafterFolder.open(str(folder)).load(target, torch.float32)
    session = drafter.session(1)
    session.observe([Accepted(0, 0, TOKENS[:11], target.lm.forward_full([TOKENS[:10]], drafter.taps))])
    return torch.cat([session.first([0]), *(session.extend([Node(0, TOKENS[10 + at], at - 2, at)]) for at in (1, 2))])
