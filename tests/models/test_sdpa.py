"""Which of torch's attention kernels a GPU is asked for. The meta device stands for any that is not a CPU."""

import pytest
import torch

from draftsmith.data.rows import Example
from draftsmith.heads.batch import Batch
from draftsmith.heads.parts.masks import causal_mask
from draftsmith.models.attention import sdpa
from draftsmith.models.attention.interface import Attention
from draftsmith.models.attention.metadata import AttentionMetadata, AttentionOptions
from draftsmith.models.attention.packing import Packing
from draftsmith.models.model import Features

TOKENS = 600


@pytest.fixture
def calls(monkeypatch):
    found, attend = [], sdpa.scaled_dot_product_attention

    def watched(query, key, value, mask, **options):
        cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        found.append({"causal": options.get("is_causal"), "cudnn": cudnn, "grouped": key.shape[1] < query.shape[1]})
        return attend(query, key, value, mask, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watched)
    return found


def heads(count, dtype=torch.bfloat16):
    return torch.empty(1, count, TOKENS, 16, dtype=dtype, device="meta")


def whole_sequence():
    return Attention(AttentionMetadata(Packing([TOKENS], torch.device("meta"))))


def test_the_float32_queries_that_rope_leaves_under_autocast_still_take_one_causal_call(calls):
    whole_sequence()(0, heads(4, torch.float32), heads(2, torch.float32), heads(2))
    assert calls == [{"causal": True, "cudnn": False, "grouped": True}]


def test_masked_attention_avoids_cudnn_and_suits_the_memory_efficient_kernel(calls):
    whole_sequence()(0, heads(4), heads(2), heads(2), AttentionOptions(window=9))
    states = torch.empty(TOKENS, 1, device="meta")
    batch = Batch.pack([Example((0,) * (TOKENS + 1), (True,) * (TOKENS + 1))], Features(states, states), 1.0)
    causal_mask(batch, None).attend(*(heads(count)[0].transpose(0, 1) for count in (4, 2, 2)))

    assert calls == [{"causal": False, "cudnn": False, "grouped": False}] * 6
    assert torch.backends.cuda.cudnn_sdp_enabled()  # as the caller had it
