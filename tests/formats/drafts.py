import torch

from draftsmith.formats.folder import DrafterFolder
from draftsmith.heads.chain import chain_logits

TOKENS = [7 * index % 250 + 2 for index in range(14)]


@torch.no_grad()
def drafted_logits(folder, target):
    """[3, draft vocabulary]: a chain after the first 11 tokens, forced along the others."""
    drafter = DrafterFolder.open(str(folder)).load(target, torch.float32)
    return chain_logits(drafter, TOKENS[:11], target.lm.forward_full([TOKENS[:10]], drafter.taps), TOKENS[11:13])
