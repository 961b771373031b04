"""In half precision the start-up trials must tell a fault from rounding."""

from dataclasses import replace

import pytest
import torch

from draftsmith import DraftsmithError
from draftsmith.models.attention import interface as attention
from draftsmith.models.attention.interface import Attention, KVCache, TritonBackend
from draftsmith.models.attention.metadata import AttentionMetadata
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.checks import support, trials
from draftsmith.models.fast_paths.capture import Capturer
from draftsmith.models.loading.target import load_target
from draftsmith.models.recurrent.states import StatePool
from draftsmith.options.loading import Loading
from tests import tiny

BFLOAT16 = Loading(dtype="bfloat16")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """Like a real model's, its logits hardly depend on any one key."""
    return tiny.build(tmp_path_factory.mktemp("calm"), initializer_range=0.005)


def in_trees(change):
    tree = KVCache.tree
    return KVCache, "tree", lambda self, visible, depths: tree(self, *change(visible, depths))


def in_commits(change):
    commit = KVCache.commit
    return KVCache, "commit", lambda self, path: commit(self, change(path))


def in_attention(change):
    attend = Attention.__call__

    def faulty(self, layer, query, key, value, options):
        return attend(self, layer, query, key, value, change(self, options))

    return Attention, "__call__", faulty


def forgetting(lost):
    """A pass after the prefill does not see the first `lost` keys of a long context."""

    def change(attending, options):
        context = attending.metadata.context
        length = int(context.lengths.max()) if context else 0
        return replace(options, window=length - lost) if length > lost else options

    return in_attention(change)


FAULTS = {
    "the tree's mask is ignored": in_trees(lambda visible, depths: (torch.ones_like(visible).tril(), depths)),
    "a node misses its parent": in_trees(lambda visible, depths: (visible.triu(), depths)),
    "depths are the nodes' places": in_trees(lambda visible, depths: (visible, torch.ones_like(depths).cumsum(1) - 1)),
    "a commit does nothing": (KVCache, "commit", lambda *_: None),
    "a commit takes the wrong branch": in_commits(lambda path: path * (path > 1)),
    "64 keys are lost": forgetting(64),
    "a page is lost": forgetting(PAGE),
    "the scale is ignored": in_attention(lambda _, options: replace(options, scale=None)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_attention_is_caught_in_bfloat16(fault, calm, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(DraftsmithError, match="attention over a tree gives wrong results"):
        load_target(calm, BFLOAT16)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "qwen3_5_text", "lfm2"])
def test_honest_rounding_is_not(family, tmp_path):
    lm = load_target(tiny.build(tmp_path, family, initializer_range=0.1), BFLOAT16).lm
    assert support.can_capture(lm) and all(check.passed for check in lm.checks)


@pytest.mark.slow
def test_a_real_model_passes_in_bfloat16_and_no_fault_does(monkeypatch):
    lm = load_target("HuggingFaceTB/SmolLM2-135M-Instruct", BFLOAT16).lm
    assert support.can_capture(lm) and all(check.passed for check in lm.checks)
    for name, fault in FAULTS.items():
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert not trials.attention_agrees(lm, triton=False), name


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_commit_that_leaves_the_recurrent_states_behind_is_caught(family, tmp_path, monkeypatch):
    name = tiny.build(tmp_path, family, initializer_range=0.01)
    load_target(name, BFLOAT16)
    monkeypatch.setattr(StatePool, "commit", lambda *_: None)
    with pytest.raises(DraftsmithError, match="after a tree and a commit"):
        load_target(name, BFLOAT16)


@pytest.mark.gpu
def test_a_replay_with_stale_lengths_is_caught_in_bfloat16(tmp_path, monkeypatch, capsys):
    lm = load_target(tiny.build(tmp_path, initializer_range=0.05), BFLOAT16).lm
    capture = Capturer.__call__

    def with_stale_positions(self, work):
        with monkeypatch.context() as patch:
            patch.setattr(AttentionMetadata, "positions", property(lambda metadata: metadata.depths.flatten()))
            return capture(self, work)

    monkeypatch.setattr(Capturer, "__call__", with_stale_positions)
    assert not support.can_capture(lm)
    assert "other logits than the same pass run eagerly" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", [None, support.TRITON, support.FUSED])
def test_a_triton_kernel_that_is_a_little_wrong_is_not_used(fault, tmp_path, monkeypatch):
    """Triton's interpreter has float16, and no bfloat16."""
    elementwise = pytest.importorskip("draftsmith.kernels.elementwise")
    monkeypatch.setattr(attention, "supports_triton", lambda device: True)
    if tiny.DEVICE == "cpu":
        monkeypatch.setattr(support, "_CONTEXT_FOR_TRITON", 0)
        monkeypatch.setattr(trials, "LONG_CONTEXT", PAGE * 2 if fault else trials.LONG_CONTEXT)
    begin, rotate = TritonBackend.__init__, elementwise.rotate
    if fault == support.TRITON:
        monkeypatch.setattr(TritonBackend, "__init__", lambda self, given: begin(self, without_its_mask(given)))
    elif fault:
        monkeypatch.setattr(elementwise, "rotate", lambda heads, cos, sin, *rest: rotate(heads, cos, -sin, *rest))
    name = tiny.build(tmp_path, "qwen3", initializer_range=0.002, num_hidden_layers=1)
    lm = load_target(name, Loading(dtype="float16" if tiny.DEVICE == "cpu" else "bfloat16")).lm

    wrong = {check.name: check.reason for check in lm.checks if not check.passed}
    assert list(wrong) == ([fault] if fault else []) and not any("logits" in reason for reason in wrong.values())
    assert (lm.triton, lm.fused is not None) == (fault != support.TRITON, fault != support.FUSED)


def without_its_mask(metadata):
    return metadata if metadata.visible is None else replace(metadata, visible=torch.ones_like(metadata.visible).tril())


@pytest.mark.parametrize(("capability", "grouped"), [((9, 0), True), ((10, 0), True), ((8, 0), False)])
def test_captured_experts_take_the_grouped_product_where_it_is_native(capability, grouped, tmp_path, monkeypatch):
    lm = load_target(tiny.build(tmp_path, "mixtral", initializer_range=0.02), BFLOAT16).lm
    before = lm.config._experts_implementation  # older versions of transformers have no `auto`
    monkeypatch.setattr(support, "compute_capability", lambda _: capability)
    assert support.can_capture(lm)
    assert lm.layers[0].mlp.experts.config._experts_implementation == ("grouped_mm" if grouped else before)
