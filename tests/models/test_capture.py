"""The CUDA side of capturing, as far as a stand-in for `torch.cuda` can show it."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from draftsmith import Decoder
from draftsmith.models.fast_paths import capture
from draftsmith.models.fast_paths.capture import Capturer


@pytest.fixture
def events(monkeypatch):
    """Each capture's pool and stream, and None wherever cuBLAS's workspaces were dropped. Its graphs hold no tensor."""
    events, cuda = [], MagicMock()
    cuda.Stream.side_effect = lambda *_: MagicMock()
    cuda.graph = lambda graph, pool, stream, **_: nullcontext(events.append((pool, stream)))
    private = SimpleNamespace(_cuda_clearCublasWorkspaces=lambda: events.append(None))
    monkeypatch.setattr(capture, "torch", SimpleNamespace(cuda=cuda, _C=private))
    return events


def doubling(capturer):
    values = torch.ones(3)
    return capturer(lambda: values * 2), weakref.ref(values)


def test_a_graph_keeps_alive_the_tensors_that_it_reads(events):
    replay, values = doubling(Capturer(torch.device("cuda")))
    assert values() is not None
    del replay
    assert values() is None


def test_graphs_share_a_stream_and_a_pool_and_each_holds_its_own_cublas_workspace(events):
    capturer = Capturer(torch.device("cuda"))
    for _ in range(2):
        doubling(capturer)
    assert events == [None, events[1], None] * 2


def test_a_dropped_engine_frees_its_pool_without_waiting_for_the_garbage_collector(llama, monkeypatch):
    monkeypatch.setattr(Capturer, "__call__", lambda self, work: work)  # which a CUDA graph's replay holds too
    decoder = Decoder.from_pretrained(llama, llama, execution="graph", tree_size=3)
    gc.disable()
    try:
        assert decoder.generate([5, 6], max_new_tokens=4).execution == "graph"
        pool = weakref.ref(decoder._idle.pop().pools[0])
        assert pool() is None
    finally:
        gc.enable()
