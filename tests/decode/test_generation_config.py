"""Every setting of a target's generation config is applied as transformers does, named in a warning, or harmless."""

import pytest
from transformers import GenerationConfig

from draftsmith import Decoder, DraftsmithError
from draftsmith.decode.sequence import Request
from draftsmith.options import generation_config
from draftsmith.options.decoding import Sampling
from tests import tiny

PROMPT = tiny.random_tokens(4) * 2
APPLIED = {
    *("max_new_tokens", "stop_strings", "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "bad_words_ids", "sequence_bias", "eos_token_id"),
}
NAMED = {
    **dict.fromkeys(["max_length", "min_length", "min_new_tokens", "num_beams", "num_return_sequences"], 3),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "guidance_scale", "max_time"], 2),
    **dict.fromkeys(["typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0.5),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], 0),
    **dict.fromkeys(["token_healing", "remove_invalid_values"], True),
    **dict.fromkeys(["begin_suppress_tokens", "constraints", "force_words_ids", "dola_layers"], (5,)),
    "encoder_repetition_penalty": 1.5,
    "exponential_decay_length_penalty": (4, 1.1),
    "watermarking_config": {"bias": 2.0},
}
OF_BEAM_SEARCH = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"}
# Parts of the names of those about speed, transformers' own speculation, or what else `generate` returns.
HARMLESS = (
    *("cache", "compile", "batching", "chunk", "assistant", "lookup", "matching_ngram", "lookbehind", "mtp"),
    *("speculation", "output_", "return_dict", "renormalize", "pad_token", "bos_token", "decoder_start", "version"),
)


@pytest.fixture(autouse=True)
def nothing_said_yet():
    generation_config._warn_once.cache_clear()


def test_every_field_of_transformers_is_accounted_for():
    fields = {key for key in vars(GenerationConfig()) if not key.startswith("_")}
    assert not {key for key in fields - {*APPLIED, *NAMED, *OF_BEAM_SEARCH} if not any(map(key.count, HARMLESS))}


@pytest.mark.parametrize(
    ("key", "value"), [*NAMED.items(), ("bad_words_ids", [[5, 6]]), ("sequence_bias", [[[5, 6], 1]])]
)
def test_a_setting_that_is_not_applied_is_named_once(key, value, capsys):
    setattr(config := GenerationConfig(), key, value)
    assert Sampling.resolve({}, config) == Sampling.resolve({}, config) == Sampling()
    assert capsys.readouterr().err.count(f" {key}") == 1


def test_the_defaults_that_older_releases_saved_cause_no_warning(capsys):
    Sampling.resolve({}, GenerationConfig(**GenerationConfig._get_default_generation_params()))
    assert not capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "sequence_bias"])
def test_forbidden_and_biased_tokens_give_transformers_answer(key, tmp_path, capsys):
    name = tiny.build(tmp_path)
    first, _, third, *_ = usual = tiny.greedy(tiny.stock(name), PROMPT, 10)
    value = {
        "suppress_tokens": [first, third, 10_000],
        "bad_words_ids": [[third], [tiny.END]],
        "sequence_bias": [[[first], -9.0], [[PROMPT[0]], 2.5]],
    }[key]
    GenerationConfig(eos_token_id=tiny.END, repetition_penalty=1.2, **{key: value}).save_pretrained(name)
    expected = tiny.greedy(tiny.stock(name), PROMPT, 10)
    assert expected != tiny.greedy(tiny.stock(name), PROMPT, 10, **{key: None}) and expected != usual
    assert Decoder.from_pretrained(name, name, tree_size=4).generate(PROMPT, max_new_tokens=10).token_ids == expected
    assert "generation_config" not in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_a_bias_is_exact_under_speculation_and_stays_with_its_request(execution, llama, near_copy):
    model, decoder = tiny.stock(llama), Decoder.from_pretrained(llama, near_copy, tree_size=4, execution=execution)
    usual = tiny.greedy(model, PROMPT, 10)
    # The fourth request takes over the slot of a biased one, beside another that has a bias.
    biases, lengths = [{}, {usual[1]: -100.0}, {usual[4]: -3.0, 77: 2.0}, {}], [3, 6, 10, 10]
    engine = decoder._pair.engine(2)
    asked = list(zip(biases, lengths, strict=True))
    found = engine.run([Request(PROMPT, Sampling(max_new_tokens=length, logit_bias=bias)) for bias, length in asked])
    for answer, (bias, length) in zip(found, asked, strict=True):
        expected = tiny.greedy(model, PROMPT, length, sequence_bias=[[[key], bias[key]] for key in bias] or None)
        assert answer.new_tokens == expected and (expected != usual[:length]) == bool(bias)
    assert engine.execution == execution and found[2].stats.accepted
    with pytest.raises(DraftsmithError, match="unknown token 258"):
        decoder.generate(PROMPT, logit_bias={258: 1})
