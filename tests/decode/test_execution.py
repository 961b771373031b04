"""Captured rounds, the Triton path, falling back from either, and how much a round asks of the device."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode import engine as engine_module
from draftsmith.decode.round import Round
from draftsmith.decode.sequence import Request
from draftsmith.decode.state import DeviceState, RoundMode
from draftsmith.models.attention import interface as attention
from draftsmith.models.attention.interface import TritonBackend
from draftsmith.models.attention.pool import PAGE
from draftsmith.models.checks import support
from draftsmith.models.fast_paths import fused
from draftsmith.models.fast_paths.capture import Capturer
from draftsmith.models.loading.target import load_target
from draftsmith.options.decoding import Sampling
from tests import tiny
from tests.operators import Copies, Operators

PROMPTS = [tiny.random_tokens(4, 1) * 2, tiny.random_tokens(PAGE + 1, 2), tiny.random_tokens(1, 3)]


def answers(decoder, length=12):
    results = decoder.generate_batch(PROMPTS, batch_size=2, max_new_tokens=length)
    return [result.token_ids for result in results], results[-1].execution


def expected(name, length=12):
    return [tiny.greedy(tiny.stock(name), prompt, length) for prompt in PROMPTS]


@pytest.fixture
def triton(monkeypatch):
    """On a CPU too, under the interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setattr(attention, "supports_triton", lambda device: True)
    if tiny.DEVICE == "cpu":  # where every idle program of a wide table takes its turn
        monkeypatch.setattr(engine_module, "_TRITON_TABLE_PAGES", 1)
        monkeypatch.setattr(support, "_CONTEXT_FOR_TRITON", PAGE)


@pytest.mark.gpu
def test_a_python_value_goes_stale_in_a_captured_round_and_spoils_its_output(llama, monkeypatch):
    host, batch_of = {"length": 0}, DeviceState._batch

    def length_from_the_host(self, *given):
        found = batch_of(self, *given)
        lengths = torch.full_like(found.context.lengths, host["length"])
        return replace(found, context=replace(found.context, lengths=lengths))

    def decoded(execution):
        engine = Decoder.from_pretrained(llama, execution=execution)._pair.engine(slots=1)
        generation = engine.add(Request(PROMPTS[0], Sampling(max_new_tokens=7)))
        while len(engine):
            host["length"] = len(generation.tokens) - 1
            engine.step()
        assert engine.execution == execution
        return generation.new_tokens

    monkeypatch.setattr(DeviceState, "_batch", length_from_the_host)
    assert decoded("eager") == expected(llama, 7)[0] != decoded("graph")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: bool(values.any()),
        lambda values: values[values > 0],
        lambda values: values[[0, 1]],
        lambda values: torch.tensor([1.0], device=values.device),
    ],
)
def test_what_waits_for_the_device_cannot_be_captured(wait):
    values = torch.ones(3, device=tiny.DEVICE)
    with pytest.raises(RuntimeError):
        Capturer(values.device)(lambda: wait(values))


@pytest.mark.gpu
def test_a_failed_capture_is_said_once_and_decoding_goes_on_eagerly(llama, near_copy, monkeypatch, capsys):
    finish = Round.finish
    monkeypatch.setattr(Round, "finish", lambda self, batch, draft: batch.roots.tolist() and finish(self, batch, draft))
    decoder = Decoder.from_pretrained(llama, near_copy, execution="graph")
    assert answers(decoder) == (expected(llama), "eager")
    assert decoder.generate(PROMPTS[0], max_new_tokens=3).execution == "eager"
    assert capsys.readouterr().err.count("runs eagerly instead") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [{}, {"tree_size": 3}])
def test_a_failed_capture_leaves_the_other_buckets_their_graphs(speculation, llama, near_copy, monkeypatch, capsys):
    """As when experts take a kernel that waits for the device, but only in passes of many tokens."""
    finish, rounds = Round.finish, Counter()

    def waits_in_a_batch(self, batch, draft):
        rounds[len(batch.roots), "eager" if batch.mode is RoundMode.EAGER else "capture"] += 1
        return (len(batch.roots) == 1 or batch.roots.tolist()) and finish(self, batch, draft)

    monkeypatch.setattr(Round, "finish", waits_in_a_batch)
    decoder = Decoder.from_pretrained(llama, near_copy, execution="graph", **speculation)
    assert answers(decoder) == (expected(llama), "graph")
    assert set(rounds) == {(2, "capture"), (2, "eager"), (1, "capture")}
    assert not speculation or rounds[2, "capture"] <= 2 < rounds[2, "eager"]  # it is not tried again
    assert capsys.readouterr().err.count("runs eagerly instead") == 1
    assert decoder._pair.engine(1).execution == "graph"


@pytest.mark.gpu
@pytest.mark.parametrize("broken", ["The Triton attention kernel", "The fused path"])
def test_a_fast_path_that_disagrees_with_the_stock_pass_is_not_used(broken, llama, monkeypatch, capsys, request):
    if "Triton" in broken:
        request.getfixturevalue("triton")
        attend = TritonBackend.attend
        monkeypatch.setattr(TritonBackend, "attend", lambda *given: attend(*given) * 1.1)
    else:
        layer = fused._Layer.__call__
        monkeypatch.setattr(fused._Layer, "__call__", lambda self, stream, *rest: layer(self, stream * 1.1, *rest))
    assert answers(Decoder.from_pretrained(llama, "ngram", execution="graph")) == (expected(llama), "eager")
    log = capsys.readouterr().err
    assert broken in log and log.count("runs eagerly instead") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "method"), [("qwen3", "eagle3"), ("gemma2", "dflash"), ("deepseek_v3", "ngram")])
@pytest.mark.exhaustive
def test_captured_rounds_over_the_triton_kernels_decode_as_transformers_does(family, method, tmp_path, request):
    name = tiny.build(tmp_path / "target", family, num_hidden_layers=2)
    drafter = method if method == "ngram" else tiny.random_head(load_target(name), tmp_path / "head", method)
    request.getfixturevalue("triton")
    decoder = Decoder.from_pretrained(name, drafter, execution="graph", tree_size=3)
    assert answers(decoder, 4) == (expected(name, 4), "graph")
    assert decoder._pair.target.lm.triton


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_half_precision_captured_rounds_choose_tokens_that_float32_rates_as_highly(dtype, llama, near_copy):
    found, execution = answers(Decoder.from_pretrained(llama, near_copy, execution="graph", dtype=dtype, tree_size=6))
    assert execution == "graph"
    for prompt, answer in zip(PROMPTS, found, strict=True):
        logits = tiny.stock(llama)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(dim=1) - logits[range(len(answer)), answer]).max() < 0.25


def costliest_round(decoder, batch_size):
    """The most reads of the device, and the most operators, of some sampled rounds that captured nothing."""
    engine, costs = decoder._pair.engine(batch_size), []
    for seed in [0, 1] * (batch_size // 2):  # the same texts at any size, so that drafts go equally deep
        sampling = Sampling(temperature=0.8, top_p=0.9, top_k=50, repetition_penalty=1.1, seed=seed)
        engine.add(Request(tiny.random_tokens(5 + 2 * seed, seed) * 2, sampling))
    engine.step()
    while len(costs) < 5:
        captured = engine.runner.capture_seconds
        with Copies() as copies, Operators() as operators:
            engine.step()
        assert len(engine.last_round) == batch_size
        if engine.runner.capture_seconds == captured:
            costs.append((copies.count + operators.waits, operators.calls))
    return map(max, zip(*costs, strict=True))


@pytest.mark.parametrize(("execution", "most_reads"), [("graph", 2), ("eager", 8)])
@pytest.mark.parametrize("speculation", [{"tree_size": 8}, {"num_speculative_tokens": 4}])
def test_a_sampled_round_seldom_reads_the_device_and_a_larger_batch_adds_few_operators(
    execution, most_reads, speculation, tmp_path
):
    name = tiny.build(tmp_path / "target", eos_token_id=tiny.VOCABULARY)
    head = tiny.random_head(load_target(name), tmp_path / "head", "eagle3")
    decoder = Decoder.from_pretrained(name, head, execution=execution, **speculation)
    (reads_of_2, calls_of_2), (reads_of_32, calls_of_32) = costliest_round(decoder, 2), costliest_round(decoder, 32)
    assert 1 <= max(reads_of_2, reads_of_32) <= most_reads
    assert calls_of_32 <= 1.25 * calls_of_2


@pytest.mark.parametrize(("execution", "reads"), [("graph", 1), ("eager", 8)])
def test_the_controllers_deepest_drafts_read_the_device_no_more_often(execution, reads, tmp_path):
    sure = tiny.build(tmp_path, eos_token_id=tiny.VOCABULARY, initializer_range=1.0, hidden_size=128)
    decoder = Decoder.from_pretrained(sure, sure, execution=execution)
    tiny.fix_costs(decoder, lambda rows: 1.0)
    assert next(costliest_round(decoder, 4)) == reads


@pytest.mark.gpu
@pytest.mark.parametrize("execution", ["eager", "graph"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 0}])
@pytest.mark.parametrize("speculation", [{"tree_size": 5}, {"num_speculative_tokens": 2}])
def test_logits_that_are_not_finite_fail_that_request_alone(execution, sampling, speculation, llama, near_copy):
    def load():
        return Decoder.from_pretrained(llama, near_copy, execution=execution, **speculation)

    prompts, options = [*PROMPTS, [200, 9]], {"batch_size": 4, "max_new_tokens": 8, **sampling}
    healthy, decoder = [each.token_ids for each in load().generate_batch(prompts, **options)], load()
    # One request meets a broken token in its prompt, and one in its answer.
    decoder._pair.target.lm.model.get_input_embeddings().weight[[200, healthy[1][3]]] = torch.nan
    results = decoder.generate_batch(prompts, **options)

    assert [each.finish_reason for each in results] == ["length", "error", "length", "error"]
    found = [each.token_ids for each in results]
    assert found == [healthy[0], healthy[1][: len(found[1])], healthy[2], []] and 0 < len(found[1]) <= 4
    with pytest.raises(DraftsmithError, match="not finite in float32"):
        decoder.generate([200])


@pytest.mark.gpu
@pytest.mark.parametrize("execution", ["eager", "graph"])
@pytest.mark.parametrize(("family", "speculation"), [("llama", "tree_size"), ("lfm2", "num_speculative_tokens")])
def test_an_overflow_at_a_rejected_draft_token_changes_no_answer(execution, family, speculation, tmp_path):
    name = tiny.build(tmp_path / "target", family, eos_token_id=tiny.VOCABULARY, tie_word_embeddings=False)
    wrong, options = tiny.build(tmp_path / "drafter", seed=1, num_hidden_layers=1), {"repetition_penalty": 1.3}
    healthy = [tiny.greedy(tiny.stock(name), prompt, 12, **options) for prompt in PROMPTS]
    pair = Decoder.from_pretrained(name, wrong, execution=execution, **{speculation: 3})._pair
    # A quarter of the tokens are broken, and none of them is in any prompt or answer.
    unused = sorted(set(range(0, tiny.VOCABULARY, 4)).difference(*PROMPTS, *healthy))
    pair.target.lm.model.get_input_embeddings().weight[unused] = torch.nan

    found = pair.engine(2).run([Request(prompt, Sampling(max_new_tokens=12, **options)) for prompt in PROMPTS])
    assert [each.new_tokens for each in found] == healthy
    assert 0 < max(each.overflows for each in found) <= 4  # drafts are tried again, but ever more rarely
