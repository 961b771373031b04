"""Hybrid models: what differs from attention alone. Their greedy output is in tests/decode/test_greedy.py."""

from dataclasses import replace

import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.batching.memory import KVBudget
from draftsmith.decode.engine import Engine
from draftsmith.decode.model_pair import load_pair
from draftsmith.decode.sampling import SamplingMode
from draftsmith.decode.sequence import Request
from draftsmith.decode.tree import Shape
from draftsmith.heads.chain import chain_logits
from draftsmith.heads.methods.draft_model import DraftModel
from draftsmith.models.footprint import kv_bytes, state_bytes
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import CausalLM
from draftsmith.options.decoding import Sampling, Speculation
from draftsmith.options.loading import Loading
from draftsmith.options.server import ServerSettings
from draftsmith.serve import memory
from tests import tiny
from tests.operators import Operators

pytestmark = pytest.mark.gpu

RULES = "qwen3_5_text", "kimi_linear", "nemotron_h", "lfm2"
LENGTHS = [70, 2, 130, 65, 9]  # in three groups, and one shorter than the convolution


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", RULES)
def test_a_packed_row_gives_each_sequence_its_own_logits_and_gradient(family, tmp_path):
    name = tiny.build(tmp_path, family)
    lm, model = CausalLM(tiny.stock(name).to(tiny.DEVICE)), tiny.stock(name)
    lm.checkpoint_gradients()
    sequences = [tiny.random_tokens(length, seed) for seed, length in enumerate(LENGTHS)]

    ours = lm.output(lm.forward_full(sequences).hidden)
    theirs = torch.cat([model(torch.tensor([each]), use_cache=False).logits[0] for each in sequences])

    assert_close(ours, theirs)
    for logits in ours, theirs:
        logits.logsumexp(dim=1).mean().backward()
    assert_close(*(each.get_input_embeddings().weight.grad for each in (lm.model, model)))


@pytest.mark.parametrize("family", RULES)
def test_a_draft_model_s_tree_grows_over_several_passes(family, tmp_path):
    target = load_target(tiny.build(tmp_path, family))
    prompt, forced = tiny.random_tokens(40), tiny.random_tokens(6, 1)
    ours = chain_logits(DraftModel(target, target.lm), prompt, target.lm.forward_full([prompt[:-1]]), forced)
    assert_close(ours, tiny.stock(tmp_path)(torch.tensor([prompt + forced])).logits[0, -7:].detach())


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_hybrid_that_drafts_for_itself_is_always_right(hybrid, execution):
    """Its output is right whatever a drafter's state is, so only acceptance shows that one."""
    decoder = Decoder.from_pretrained(hybrid, hybrid, num_speculative_tokens=3, execution=execution)
    prompts = [tiny.random_tokens(length, length) for length in (40, 1, 7)]
    for result in decoder.generate_batch(prompts, batch_size=2, max_new_tokens=21):
        assert result.stats.rounds <= -(-(len(result.token_ids) - 1) // 4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_chunked_prefill_preemption_and_repeated_prompts_keep_the_state_right(family, tmp_path):
    name = tiny.build(tmp_path, family)
    target, model = replace(load_target(name), eos_ids=frozenset()), tiny.stock(name)
    drafter = DraftModel(target, target.lm)
    engine = Engine(target, drafter, Speculation(tree_size=4), slots=3, budget=KVBudget(pages=14, prefill_tokens=37))
    prompts = [tiny.random_tokens(50), tiny.random_tokens(50), tiny.random_tokens(60, 1)]

    answers = engine.run([Request(prompt, Sampling(max_new_tokens=30)) for prompt in prompts])

    assert [each.new_tokens for each in answers] == [
        tiny.greedy(model, each, 30, eos_token_id=None) for each in prompts
    ]
    assert engine.scheduler.counts.preemptions > 0
    assert engine.scheduler.counts.found == 0


def verifying_eight_nodes(name, batch, branches):
    target = replace(load_target(name, Loading(execution="eager")), eos_ids=frozenset())
    engine = Engine(target, None, Speculation(tree_size=8, lookup=True), slots=batch)
    for seed in range(batch):
        engine.add(Request(tiny.random_tokens(5, seed), Sampling(max_new_tokens=40)))
    engine.step()
    rows = engine.state.captured_batch(engine.state.slots_of(engine.scheduler.running), SamplingMode())
    lookup = torch.full([4, batch, 8 // branches, branches], 0.5, device=rows.slots.device)
    draft = engine.round.draft(rows, Shape(8, 0, branches, True), lookup)
    with torch.inference_mode(), Operators() as operators:
        engine.round.verify(rows, draft)
    return operators


def test_a_tree_costs_the_operators_and_the_memory_of_a_chain_in_any_batch(hybrid):
    chain, tree, batch = (verifying_eight_nodes(hybrid, *each) for each in ((2, 1), (2, 4), (16, 4)))
    assert chain.largest == tree.largest
    assert chain.calls == tree.calls == batch.calls


@pytest.mark.parametrize("family", [*tiny.HYBRIDS, "gemma4_text"])
def test_the_dry_run_knows_what_the_pool_holds(family, tmp_path):
    lm = load_target(tiny.build(tmp_path, family)).lm
    (pool := lm.new_pool(slots=3)).grow(1)
    assert 16 * kv_bytes(lm) == sum(tensor.nbytes for tensor in pool.tensors.values())
    assert 3 * state_bytes(lm) == sum(tensor.nbytes for tensor in pool.states.layers.values())
    assert len(pool.shared) == (2 if family == "gemma4_text" else 0)


def test_a_server_whose_states_would_not_fit_says_so(hybrid, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**6)
    pair = load_pair(hybrid, "none", Speculation(), Loading())
    with pytest.raises(DraftsmithError, match=r"recurrent states of 1000 sequences.*--batch-size"):
        memory.plan_budget(pair, ServerSettings(batch_size=1000))
