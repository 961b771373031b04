"""Priming EAGLE and MTP, whose stream begins as a linear map of the embedding and the target's state, joined."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.layers import Layer
from draftsmith.heads.parts.masks import causal_mask
from draftsmith.heads.parts.unrolled import UnrolledHead
from draftsmith.heads.priming.codes import SharedCode, token_code, unit
from draftsmith.heads.priming.induction import InductionHead, Readout, match_size, silence_mlp
from draftsmith.heads.priming.moments import Moments
from draftsmith.heads.priming.sample import Sample, Transitions


@dataclass(frozen=True)
class JoinedLayer:
    head: UnrolledHead
    join: Callable[[Tensor, Tensor], Tensor]  # from the embedding of x[t+1] and f[t] to [rows, 2 * width]
    entry: nn.Linear  # from that to the stream
    layer: Layer
    gain: Tensor  # [width]: between the stream and the output layer

    def prime(self, sample: Sample, boost: float) -> None:
        """A sure copy raises its token's logit by `boost`."""
        self._fit_entry_and_attention(sample, boost)
        silence_mlp(self.layer, 1.0)
        self._fit_mlp(sample)

    def _fit_entry_and_attention(self, sample: Sample, boost: float) -> None:
        head, entry, width = self.head, self.entry.weight, self.head.width
        value = token_code(head, self.layer.self_attn.v_proj.out_features)
        readout, size = Readout.of(head, self.gain, value), match_size(head.sizes.head_size, width)

        # Four parts of one width: the two that are joined, the wanted state, and the normalised embedding of x[t+1].
        moments, shared = Moments.zeros(2 * width, 2 * width, head.device), SharedCode(head, sample)
        for rows in sample.parts(Transitions.of):
            embedded = head.embed(rows.next_token)
            inputs = self.join(embedded, rows.hidden)
            moments.add(inputs, rows.next_hidden / self.gain, unit(embedded))
            shared.add(rows.token, inputs[:, width:])
        moments.pool(sample.sum)
        on_token, on_state = shared.solve(size, sample.sum)
        of_next_token, of_token = pad(torch.cat([on_token, value]), (3 * width, 0)), pad(on_state, (width, 2 * width))

        entry.copy_(moments.ridge()[:width])
        embedding = torch.eye(width, device=head.device)
        on_embedding = moments.mapped(embedding, of_next_token[: 2 * size]).ridge()
        spread = float(moments.mapped(entry).variances().median().sqrt())
        readout.store_code(entry, spread * torch.block_diag(on_embedding, on_state))

        # A norm before attention is taken to divide every row alike, which saves a pass.
        codes = moments.mapped(entry, torch.cat([of_token, of_next_token]))
        normed = isinstance(self.layer.input_layernorm, nn.RMSNorm)
        weight = codes.ridge() * (float(codes.mean_square().sqrt()) if normed else 1.0)
        key, query, fuller = weight.split([size, size, len(value)])
        InductionHead(query, key, fuller, boost * readout.unembedding).write_into(self.layer)

    def _fit_mlp(self, sample: Sample) -> None:
        """Let its random features make up as much as they can of what the linear guess misses."""
        down = self.layer.mlp.down_proj
        moments = Moments.zeros(down.in_features, down.out_features, self.head.device)
        for activations, missed in sample.parts(self._activations):
            moments.add(activations, missed)
        moments.pool(sample.sum)
        down.weight.copy_(moments.ridge())

    def _activations(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        head, layer = self.head, self.layer
        guess = self.entry(self.join(head.embed(batch.labels), head.cast(batch.features.hidden)))
        attend = causal_mask(batch, head.options.sliding_window).attend
        attended = layer.self_attn(layer.input_layernorm(guess), head.rope.at(batch.positions), attend)
        for rows in Transitions.of(batch):
            normed = layer.post_attention_layernorm(guess[rows.indices] + attended[rows.indices])
            activations = silu(layer.mlp.gate_proj(normed)).mul_(layer.mlp.up_proj(normed))
            yield activations, rows.next_hidden / self.gain - guess[rows.indices]
