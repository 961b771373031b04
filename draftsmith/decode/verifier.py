"""The target's pass, over prompts or over drafts, up to the tokens that it chooses."""

from collections.abc import Callable, Sequence

from torch import Tensor

from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.pool import KVPool
from draftsmith.models.loading.target import Target
from draftsmith.models.model import Features


class Verifier:
    """Runs the target. In contrastive decoding it also runs the amateur on the same tokens, with a second KV pool."""

    def __init__(self, target: Target, taps: Sequence[int], slots: int) -> None:
        self.lm, self.contrast, self.taps = target.lm, target.contrast, taps
        models = [self.lm, *([self.contrast.amateur] if self.contrast else ())]
        self.pools: list[KVPool] = [model.new_pool(slots) for model in models]

    def __call__(
        self,
        slots: Tensor,  # [batch]
        tokens: Tensor,  # [tokens]
        metadata: AttentionMetadata,
        choose: Callable[[Tensor], Tensor],  # from logits [scored, vocabulary] to tokens [scored]
        scored: Tensor | slice = slice(None),  # the tokens whose successors are wanted
    ) -> tuple[Features, Tensor]:
        features = self.lm(tokens, Attention(metadata, self.pools[0], self.lm.triton), self.taps)
        logits = self.lm.output(features.hidden[scored]).to(tokens.device)
        if self.contrast:
            amateur = self.contrast.amateur
            hidden = amateur(amateur.readable(tokens), Attention(metadata, self.pools[1], amateur.triton)).hidden
            logits = self.contrast(logits, hidden[scored])
        return features, choose(logits)
