import pytest
import torch

from draftsmith import DraftsmithError, Evaluation, evaluate_drafter, train_drafter
from draftsmith.data.chat.format import ChatFormat
from draftsmith.decode import engine
from draftsmith.decode import round as round_module
from draftsmith.decode.batching import memory
from draftsmith.evaluate.trial import Trial
from draftsmith.models.attention.pool import KVPool
from draftsmith.report.verdict import remarks
from tests import tiny


def test_the_counts_of_a_perfect_drafter_are_the_worked_ones(llama, prompts, tmp_path):
    # After the first token, ten remain: two rounds of 3 + 1, and one of 1 + 1.
    options = {"num_speculative_tokens": 3, "max_new_tokens": 11, "batch_size": 2}
    found = evaluate_drafter(llama, target=llama, data=prompts, limit=2, out=tmp_path / "out", **options)

    assert (found.prompts, found.rounds, found.drafted, found.accepted, found.tokens) == (2, 6, 14, 14, 20)
    assert (found.mean_accepted_length, found.acceptance_rate, found.identical) == (20 / 6, 1.0, 2)
    assert found.accepted_by_position == found.drafted_by_position == [6, 4, 4]
    assert found.speedup == found.tokens_per_second / found.baseline_tokens_per_second
    assert {name: figures["tokens"] for name, figures in found.by_category.items()} == {"a": 10, "b": 10}
    assert Evaluation.load(tmp_path / "out") == found
    with pytest.raises(DraftsmithError, match="holds other results"):
        evaluate_drafter("none", target=llama, out=tmp_path / "out")


def test_the_drafter_and_lookup_are_each_measured_alone(medusa, llama):
    both = evaluate_drafter(medusa, tree_size=6)
    alone = {
        "drafter": evaluate_drafter(medusa, tree_size=6, lookup=False),
        "lookup": evaluate_drafter(
            "ngram", target=llama, data=medusa / "heldout.jsonl", tree_size=6, max_new_tokens=12
        ),
        "both": both,
    }
    assert {name: (row["rounds"], row["drafted"]) for name, row in both.by_proposer.items()} == {
        name: (each.rounds, each.drafted) for name, each in alone.items()
    }


def test_a_divergence_is_reported_with_its_place_and_logit_gap(llama, target, tmp_path, monkeypatch):
    def second_best_at_the_fourth_token(logits, rows, draft, metadata):
        chosen = choose(logits, rows, draft, metadata)
        if rows.generations[0].lookup:
            chosen = chosen.where(
                metadata.positions != len(rows.generations[0].request.prompt) + 2, logits.topk(2).indices[:, 1]
            )
        return chosen

    choose = round_module._choose
    monkeypatch.setattr(round_module, "_choose", second_best_at_the_fourth_token)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x"}])
    found = evaluate_drafter("ngram", target=llama, data=data, max_new_tokens=6)

    model, prompt = tiny.stock(llama), ChatFormat(target.tokenizer).prompt([{"role": "user", "content": "x"}])
    best, second = model(torch.tensor([prompt + tiny.greedy(model, prompt, 3)])).logits[0, -1].topk(2).values.tolist()
    assert found.identical == 0
    gap, noise = pytest.approx(best - second, abs=1e-4), pytest.approx(0, abs=1e-4)
    assert found.divergences == [{"prompt": 0, "turn": 0, "position": 3, "logit_gap": gap, "noise": noise}]
    assert "so rounding cannot explain that" in " ".join(remarks(found))


def test_an_answer_that_only_ends_early_is_not_identical(llama, prompts, monkeypatch):
    def ending_early(self, request):
        generation = add(self, request)
        generation.end -= bool(generation.lookup)
        return generation

    add = engine.Engine.add
    monkeypatch.setattr(engine.Engine, "add", ending_early)
    found = evaluate_drafter("ngram", target=llama, data=prompts, limit=1, max_new_tokens=6)
    assert (found.identical, found.divergences[0]["position"]) == (0, 5) and "ends early" in " ".join(remarks(found))


def test_in_half_precision_answers_part_at_near_ties_and_that_is_told_from_a_fault(prompts, tmp_path):
    """Every token has a twin, whose logit is a rounding error away."""
    model = tiny.stock(name := tiny.build(tmp_path, hidden_size=128, eos_token_id=tiny.VOCABULARY))
    rows = model.lm_head.weight.data
    rows[1::2] = rows[::2] + 0.003 * torch.randn_like(rows[::2])
    model.save_pretrained(name)
    found = evaluate_drafter(name, target=name, data=prompts, limit=4, max_new_tokens=40, dtype="bfloat16", tree_size=9)
    assert found.identical < 4 and "so that is rounding" in " ".join(remarks(found))

    found.divergences[0]["logit_gap"] = 1.0
    assert "so rounding cannot explain that" in " ".join(remarks(found))


def test_the_drafters_record_of_its_traffic_is_reused(llama, prompts, target, tmp_path, monkeypatch):
    traffic = {"chat__system_prompt": "Hi.", "data__temperature": 0.7, "data__max_new_tokens": 5}
    train_drafter(tiny.recipe(llama, tmp_path / "run", data__sources=prompts, **traffic))
    asked, add = [], engine.Engine.add
    monkeypatch.setattr(engine.Engine, "add", lambda self, request: asked.append(request) or add(self, request))

    found = evaluate_drafter(tmp_path / "run")

    assert (found.settings["temperature"], found.settings["max_new_tokens"], found.identical) == (0.7, 5, None)
    assert target.tokenizer.decode(asked[-1].prompt).startswith("<|im_start|>system\nHi.")


def test_with_little_memory_the_compared_decoders_get_equal_shares_of_it(llama, near_copy, prompts, monkeypatch):
    pools, grow = {}, KVPool.grow

    def noting(pool, pages):
        grow(pool, pages)
        pools[pool] = pages

    monkeypatch.setattr(KVPool, "grow", noting)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2_000_000 - 6144 * sum(pools.values()))  # bytes of a page
    engines, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda self, *given: engines.extend(self.engines.values()) or run(self, *given))

    evaluate_drafter(near_copy, target=llama, data=prompts, limit=8, batch_size=8, max_new_tokens=16, tree_size=4)

    assert len(engines) == 5 and len({engine.scheduler.blocks.pages for engine in engines}) == 1


def test_without_data_the_target_writes_the_prompts(llama, near_copy):
    assert evaluate_drafter(near_copy, target=llama, limit=2, max_new_tokens=4).prompts == 2


def test_answers_that_end_at_once_have_no_speedup(llama, prompts):
    assert evaluate_drafter("ngram", target=llama, data=prompts, limit=1, max_new_tokens=1).speedup is None
