"""An answer ends in the right place, wherever in a draft that falls. The target drafts for itself."""

from dataclasses import replace

import pytest
from transformers import GenerationConfig

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.text import Transcript
from tests import tiny

PROMPT = tiny.random_tokens(7, seed=4)
OFFSETS = range(11)  # the first token, and every place in two rounds of five


@pytest.fixture(scope="module")
def decoder(llama):
    return Decoder.from_pretrained(llama, llama, num_speculative_tokens=4)


@pytest.fixture(scope="module")
def answer(llama):
    return tiny.greedy(tiny.stock(llama), PROMPT, 16)


@pytest.mark.parametrize("offset", OFFSETS)
def test_the_length_limit_holds_at_every_offset(decoder, answer, offset):
    result = decoder.generate(PROMPT, max_new_tokens=offset + 1)
    assert (result.token_ids, result.finish_reason) == (answer[: offset + 1], "length")
    assert result.stats.tokens == offset


@pytest.mark.parametrize("offset", OFFSETS)
def test_an_eos_ends_the_answer_at_every_offset(decoder, answer, offset):
    pair = decoder._pair
    target = replace(pair.target, eos_ids=frozenset([tiny.END, answer[offset]]))
    result = Decoder(replace(pair, target=target)).generate(PROMPT, max_new_tokens=16)
    assert (result.token_ids, result.finish_reason) == (answer[: answer.index(answer[offset]) + 1], "stop")


def test_every_eos_id_of_the_generation_config_counts(answer, tmp_path):
    name = tiny.build(tmp_path)
    GenerationConfig(eos_token_id=[tiny.END, answer[3]]).save_pretrained(name)
    assert Decoder.from_pretrained(name).generate(PROMPT).token_ids == tiny.greedy(tiny.stock(name), PROMPT, 16)


@pytest.fixture(scope="module")
def spelling(tmp_path_factory):
    """A decoder whose tokens are all ASCII, and its answer to the prompt."""
    name = tiny.build(tmp_path_factory.mktemp("ascii"), vocab_size=90)
    decoder = Decoder.from_pretrained(name, name, num_speculative_tokens=4)
    return decoder, decoder.generate([5, 9, 40], max_new_tokens=16).text


@pytest.mark.parametrize("offset", OFFSETS)
def test_a_stop_string_ends_the_answer_at_every_offset_and_is_never_streamed(spelling, offset):
    decoder, text = spelling
    stop = text[offset : offset + 3]
    chunks = list(decoder.stream([5, 9, 40], max_new_tokens=16, stop=["never", stop]))
    result = chunks[-1].result
    assert "".join(chunk.text for chunk in chunks) == result.text == text[: text.index(stop)]
    assert (len(result.token_ids), result.finish_reason) == (text.index(stop) + 3, "stop")


def test_the_start_of_a_stop_string_is_streamed_once_it_proves_harmless(spelling):
    decoder, text = spelling
    chunks = decoder.stream([5, 9, 40], max_new_tokens=16, stop=[text[2:6] + "\n", text[-2:] + "\n"])
    assert "".join(chunk.text for chunk in chunks) == text


def test_text_grows_by_whole_characters():
    tokenizer, text = tiny.byte_tokenizer(), "é 日本 🦙!"
    transcript, seen = Transcript(tokenizer, tokenizer.encode("ü"), ()), set()
    for token in tokenizer.encode(text):
        transcript.add(token)
        seen.add(transcript.text)
    assert seen == {text[:end] for end in range(len(text) + 1)}


def test_streamed_text_is_the_tokenizers_own_even_where_bytes_are_not_text(decoder):
    chunks = list(decoder.stream(tiny.byte_tokenizer().encode("hello"), max_new_tokens=80))
    expected = tiny.byte_tokenizer().decode(chunks[-1].result.token_ids, skip_special_tokens=True)
    assert "".join(chunk.text for chunk in chunks) == expected
    assert {chunk.source for chunk in chunks} == {"target", "drafter"}


@pytest.mark.parametrize("drafter_context", [20, 12])
def test_an_answer_ends_with_the_context_and_outlives_a_drafters(drafter_context, tmp_path):
    name = tiny.build(tmp_path / "target", "gpt2", max_position_embeddings=20)
    drafter = tiny.build(tmp_path / "drafter", "gpt2", max_position_embeddings=drafter_context)
    result = Decoder.from_pretrained(name, drafter, tree_size=8).generate(PROMPT)
    assert (result.token_ids, result.finish_reason) == (tiny.greedy(tiny.stock(name), PROMPT, 13), "length")


def test_a_prompt_beyond_the_context_is_refused(decoder):
    with pytest.raises(DraftsmithError, match=r"256 tokens.*holds 256.*Shorten"):
        decoder.generate(tiny.random_tokens(256))
