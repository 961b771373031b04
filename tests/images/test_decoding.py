"""Decoding prompts with images gives what transformers gives."""

import pytest
import torch

from draftsmith import Decoder, DraftsmithError
from draftsmith.data.chat.template import ChatOptions
from draftsmith.data.images.image import OWN_FILES
from draftsmith.data.images.tokens import occurrences, with_placeholders
from draftsmith.decode import engine as engine_module
from draftsmith.decode.engine import Engine
from draftsmith.decode.sequence import Request
from draftsmith.models.attention import sdpa
from draftsmith.models.loading.target import load_target
from draftsmith.models.model import Features
from draftsmith.options.decoding import Sampling
from tests import tiny
from tests.images import models
from tests.images.models import FAMILIES, asking, picture, stock_answer

PROMPTS = [asking("aa bb aa bb aa", *images) for images in ([], [picture(1)], [picture(2, (24, 48)), picture(3)])]


def tokens_of(target, messages):
    return target.chat(ChatOptions()).request(messages, None, None, OWN_FILES)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_transformers_with_a_head_and_with_lookup(family, seeing, tmp_path):
    name = seeing(family)
    expected = [stock_answer(name, messages, 16) for messages in PROMPTS]
    assert expected[1] != stock_answer(name, asking("aa bb aa bb aa", picture(9)), 16)
    head = tiny.random_head(load_target(name), tmp_path / "head", "eagle3")
    for drafter, options in (head, {"tree_size": 5}), ("ngram", {"num_speculative_tokens": 3, "prompt_lookup_min": 1}):
        found = Decoder.from_pretrained(name, drafter, **options).generate_batch(
            PROMPTS, max_new_tokens=16, batch_size=3
        )
        assert [result.token_ids for result in found] == expected
        assert all(result.stats.drafted for result in found)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_the_stock_ones_in_chunks_from_cached_pages_and_in_whole_passes(family, seeing, monkeypatch):
    monkeypatch.setattr(engine_module, "CPU_PREFILL_TOKENS", 11)
    monkeypatch.setattr(sdpa, "QUERY_BLOCK", 7)
    target, inputs = load_target(name := seeing(family)), models.stock_inputs(name, PROMPTS[2])
    stock, entering = tiny.stock(name), []
    for layer in stock.get_decoder().layers:
        layer.register_forward_pre_hook(lambda _, given: entering.append(given[0][0]))
    with torch.no_grad():
        stock(**inputs)
    tokens, expected = tokens_of(target, PROMPTS[2]), torch.cat(entering, dim=1)
    assert with_placeholders(tokens) == inputs["input_ids"][0].tolist()

    engine, request = Engine(target, taps=[0, 1, 2]), Request(tokens, Sampling(max_new_tokens=8), keep_features=True)
    (first,), (again,) = engine.run([request]), engine.run([request])
    assert again.new_tokens == first.new_tokens and (again.cached > 0) == (family != "qwen3_5")
    whole = target.lm.features([[5, 6, 7], first.tokens[:-1]], [0, 1, 2])[1]
    torch.testing.assert_close(whole.tapped[: len(tokens)], expected, atol=2e-4, rtol=1e-4)
    for generation in first, again:
        torch.testing.assert_close(Features.join(generation.features).tapped, whole.tapped, atol=2e-4, rtol=1e-4)


def test_prompts_that_differ_only_in_their_picture_share_nothing_after_it(seeing):
    target = load_target(seeing("qwen3_vl"))
    opening = [{"role": "system", "content": "Look closely at what follows, please."}]
    one, other = (tokens_of(target, opening + asking("What is it?" * 5, picture(seed))) for seed in (1, 2))
    assert with_placeholders(one) == with_placeholders(other)
    engine, sampling = Engine(target), Sampling(max_new_tokens=8)
    _, (second,) = engine.run([Request(one, sampling)]), engine.run([Request(other, sampling)])
    assert 0 < second.cached < occurrences(other)[0].places[0]
    assert second.new_tokens == Engine(target).run([Request(other, sampling)])[0].new_tokens


def test_recorded_rounds_follow_each_sequence_s_positions(seeing):
    decoder = Decoder.from_pretrained(name := seeing("qwen3_vl"), "ngram", execution="graph", num_speculative_tokens=2)
    for messages in PROMPTS[2], PROMPTS[0], PROMPTS[1]:  # They take turns in one slot.
        result = decoder.generate(messages, max_new_tokens=10)
        assert (result.execution, result.token_ids) == ("graph", stock_answer(name, messages, 10))


def test_text_loads_no_encoder_and_images_load_no_layers(seeing):
    decoder = Decoder.from_pretrained(seeing("gemma3"))
    vision = decoder._pair.target.lm.vision
    decoder.generate("Hello", max_new_tokens=2)
    assert "model" not in vars(vision) and "_stock" not in vars(vision.processor)
    decoder.generate("Hello", images=[picture()], max_new_tokens=2, repetition_penalty=1.2)
    assert not any("language_model.layers" in name for name, _ in vision.model.named_parameters())


def test_a_loaded_model_takes_images_and_is_left_as_it_was(seeing):
    model, expected = tiny.stock(name := seeing("mistral3")), stock_answer(name, PROMPTS[1], 8)
    assert Decoder.from_pretrained(model).generate(PROMPTS[1], max_new_tokens=8).token_ids == expected
    assert model.generate(**models.stock_inputs(name, PROMPTS[1]), max_new_tokens=8)[0, -8:].tolist() == expected


def test_generate_takes_files_and_says_what_is_wrong(seeing, run, tmp_path):
    for seed in 1, 2:
        picture(seed).save(tmp_path / f"{seed}.png")
    files = [word for seed in (1, 2) for word in ("--image", tmp_path / f"{seed}.png")]
    decoder = Decoder.from_pretrained(name := seeing("qwen3_vl"))
    expected = decoder.generate("Hi", images=[picture(1), picture(2)], max_new_tokens=8).text
    assert run("generate", "none", "Hi", "--target", name, "--max-new-tokens", 8, *files)[1] == expected + "\n"
    with pytest.raises(DraftsmithError, match="missing image file"):
        decoder.generate("Hi", images=tmp_path / "absent.png")
    with pytest.raises(DraftsmithError, match="spells"):
        decoder.generate("Hi <|image_pad|>", images=[picture()])
    with pytest.raises(DraftsmithError, match="spells"):
        Decoder.from_pretrained(seeing("gemma3")).generate("Hi <image_soft_token>", images=[picture()])
    with pytest.raises(DraftsmithError, match="the target does not take"):
        Decoder.from_pretrained(tiny.build(tmp_path / "text")).generate("Hi", images=[picture()])


@pytest.mark.slow
def test_smolvlm_equals_transformers(tmp_path):
    name, whole = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    target = load_target(name)
    head = tiny.random_head(target, tmp_path / "head", "eagle3")
    decoder = Decoder.from_pretrained(name, head, tree_size=5, lookup=True)
    decoder._chat = target.chat(ChatOptions(image_args=whole))
    prompts = [asking("Describe what you see.", *images) for images in ([], [picture(1)], [picture(2), picture(3)])]
    found = decoder.generate_batch(prompts, max_new_tokens=12, batch_size=3)
    assert [result.token_ids for result in found] == [stock_answer(name, messages, 12, **whole) for messages in prompts]
    assert (
        with_placeholders(tokens_of(target, prompts[2]))
        == models.stock_inputs(name, prompts[2])["input_ids"][0].tolist()
    )
