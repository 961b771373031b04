"""Greedy output is transformers' own, token for token."""

import pytest
from transformers import AutoTokenizer

from draftsmith import Decoder, DraftsmithError
from tests import tiny
from tests.tiny import HEADS

PROMPTS = [tiny.random_tokens(5, 1) * 3, tiny.random_tokens(1, 2), tiny.random_tokens(11, 3)]


@pytest.mark.gpu
@pytest.mark.parametrize("execution", ["eager", "graph"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.exhaustive
def test_every_family_decodes_as_transformers_does(family, execution, tmp_path):
    name, drafter = tiny.build(tmp_path / "target", family), tiny.build(tmp_path / "drafter", family, noise=0.015)
    model = tiny.stock(name)
    expected = [tiny.greedy(model, prompt, 4 * tiny.WINDOW) for prompt in PROMPTS]
    # On CUDA the experts' grouped product reads its offsets on the host, unless it is in bfloat16.
    grouped = (
        any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters()) and "llama4" not in family
    )
    ran = "eager" if tiny.DEVICE != "cpu" and grouped else execution

    for speculation in {"num_speculative_tokens": 3}, {"tree_size": 9}:
        decoder = Decoder.from_pretrained(name, drafter, execution=execution, **speculation)
        results = decoder.generate_batch(PROMPTS, batch_size=2, max_new_tokens=4 * tiny.WINDOW)
        assert [result.token_ids for result in results] == expected
        assert 0 < sum(each.stats.accepted for each in results) < sum(each.stats.drafted for each in results)
        assert {result.execution for result in results} == {ran}


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [{}, {"tree_size": 40}, {"num_speculative_tokens": 3}])
@pytest.mark.parametrize("method", [*HEADS, "draft-model", "ngram", "none"])
@pytest.mark.exhaustive
def test_every_method_decodes_as_transformers_does_in_captured_rounds(
    method, speculation, llama, target, near_copy, tmp_path
):
    drafter = tiny.random_head(target, tmp_path, method) if method in HEADS else method
    decoder = Decoder.from_pretrained(
        llama, near_copy if method == "draft-model" else drafter, execution="graph", **speculation
    )
    prompts, model = [*PROMPTS, tiny.random_tokens(37, 4), tiny.random_tokens(2, 5) * 9], tiny.stock(llama)
    results = decoder.generate_batch(prompts, batch_size=3, max_new_tokens=20, repetition_penalty=0.8)
    assert [each.token_ids for each in results] == [
        tiny.greedy(model, each, 20, repetition_penalty=0.8) for each in prompts
    ]
    assert {result.execution for result in results} == {"graph"}
    assert any(result.stats.drafted for result in results) == (method != "none")


@pytest.mark.gpu
@pytest.mark.parametrize("penalty", [1.0, 1.3])
@pytest.mark.parametrize("speculation", [{}, {"tree_size": 12}, {"num_speculative_tokens": 4}, {"lookup": False}])
@pytest.mark.parametrize("drafter", ["none", "ngram", "medusa", "near_copy"])
def test_a_ragged_batch_equals_its_prompts_run_alone(drafter, speculation, penalty, llama, request):
    if drafter == "ngram":
        speculation = speculation | {"lookup": True}
    drafter = drafter if drafter in ("none", "ngram") else request.getfixturevalue(drafter)
    decoder, model = Decoder.from_pretrained(llama, drafter, **speculation), tiny.stock(llama)
    results = decoder.generate_batch(PROMPTS, max_new_tokens=14, repetition_penalty=penalty)
    expected = [tiny.greedy(model, prompt, 14, repetition_penalty=penalty) for prompt in PROMPTS]
    assert [result.token_ids for result in results] == expected


def test_a_rope_base_and_scaling_of_the_targets_own_are_kept(tmp_path):
    name = tiny.build(tmp_path, rope_parameters={"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0})
    result = Decoder.from_pretrained(name, name, tree_size=6).generate(PROMPTS[0], max_new_tokens=20)
    assert result.token_ids == tiny.greedy(tiny.stock(name), PROMPTS[0], 20)


@pytest.mark.parametrize("prompt", [None, 3, [1.5], [10**6], [{"content": "no role"}], [{"role": "user"}]])
def test_what_is_not_a_prompt_is_a_clear_error(prompt, llama):
    with pytest.raises(DraftsmithError, match="A prompt is"):
        Decoder.from_pretrained(llama).generate(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"])
def test_real_models_decode_as_transformers_does(name):
    try:
        model, tokenizer = tiny.stock(name), AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    text = "Repeat after me: the quick brown fox jumps over the lazy dog. The quick brown"
    prompt = tokenizer.encode(text)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    result = Decoder.from_pretrained(name, "ngram", tree_size=8).generate(text, max_new_tokens=32)

    assert result.token_ids == tiny.greedy(model, prompt, 32)
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert result.stats.accepted > 0
