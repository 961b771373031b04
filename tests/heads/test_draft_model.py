import pytest
import torch

from draftsmith import Decoder, DraftsmithError, train_drafter
from tests import tiny
from tests.models.test_linears import needs_fbgemm

PROMPT = tiny.random_tokens(9, seed=6)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_rounds_and_accepted_counts_are_those_of_transformers_assisted_generation(length, llama, near_copy):
    ours = Decoder.from_pretrained(llama, near_copy, num_speculative_tokens=length).generate(PROMPT, max_new_tokens=48)

    model, assistant, passes = tiny.stock(llama), tiny.stock(near_copy), []
    assistant.generation_config.update(
        num_assistant_tokens=length, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
    )
    model.register_forward_hook(lambda *_: passes.append(1))
    # transformers drafts from the prompt itself, while our first token comes from reading it.
    theirs = tiny.greedy(model, PROMPT + ours.token_ids[:1], 47, assistant_model=assistant)

    assert ours.token_ids[1:] == theirs
    assert (ours.stats.rounds, ours.stats.accepted) == (len(passes), len(theirs) - len(passes))
    assert 0 < ours.stats.acceptance_rate < 1


@pytest.mark.parametrize(("target_size", "draft_size"), [(320, 264), (264, 320)])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_vocabularies_may_differ_by_their_padding(target_size, draft_size, temperature, tmp_path):
    name = tiny.build(tmp_path / "target", vocab_size=target_size)
    drafter = tiny.build(tmp_path / "drafter", vocab_size=draft_size, seed=1)
    decoder = Decoder.from_pretrained(name, drafter, num_speculative_tokens=3)

    result = decoder.generate(PROMPT, max_new_tokens=40, temperature=temperature, seed=0)

    assert decoder._pair.drafter.vocabulary.tolist() == list(range(tiny.VOCABULARY))
    assert max(result.token_ids) < target_size
    assert temperature or result.token_ids == tiny.greedy(tiny.stock(name), PROMPT, 40)


def test_another_tokenizer_is_refused_with_what_differs(llama, tmp_path):
    drafter = tiny.build(tmp_path, tokenizer=tiny.byte_tokenizer(extra=["ab", "cd"]), vocab_size=260)
    with pytest.raises(DraftsmithError, match=r"260 tokens against 258, and 2 ids differ \(id 258 is 'ab' .* missing"):
        Decoder.from_pretrained(llama, drafter)


def test_low_confidence_ends_a_draft_early(llama, near_copy):
    def drafted(**options):
        decoder = Decoder.from_pretrained(llama, near_copy, num_speculative_tokens=6, **options)
        return decoder.generate(PROMPT, max_new_tokens=30).stats.drafted_by_position

    assert (len(drafted()), len(drafted(min_confidence=1.0))) == (6, 1)


@needs_fbgemm
def test_an_int8_draft_still_drafts_well_and_leaves_the_target_exact(llama):
    decoder = Decoder.from_pretrained(llama, llama, num_speculative_tokens=2, draft_int8=True)
    result = decoder.generate(PROMPT, max_new_tokens=40)
    assert result.token_ids == tiny.greedy(tiny.stock(llama), PROMPT, 40)
    assert result.stats.acceptance_rate > 0.4
    assert decoder._pair.drafter.lm.kernels == ["int8"]
    assert decoder._pair.target.lm.dtype == torch.float32


def test_a_primed_cut_student_starts_nearer_to_its_target(prompts, tmp_path):
    name = tiny.build(tmp_path / "target", num_hidden_layers=4, intermediate_size=128, initializer_range=0.1)

    def first_loss(prime):
        options = {"method": "draft-model", "drafter": {"layers": 2, "prime": prime}, "train__steps": 0}
        train_drafter(tiny.recipe(name, tmp_path / str(prime), data__sources=prompts, data__rows=26, **options))
        return tiny.metrics(tmp_path / str(prime))[0]["validation/loss_1"]

    assert first_loss(prime=True) < 0.8 * first_loss(prime=False)
