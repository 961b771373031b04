"""Reading a target's generation_config.json. A setting that changes the output is applied, or named in a warning."""

import math
from functools import cache
from typing import Any

from draftsmith.progress import warn

_SAME_NAME = "max_new_tokens", "top_p", "top_k", "min_p", "repetition_penalty", "suppress_tokens"
# These settings are not applied. Each has the value at which it changes nothing. `num_beams` covers all of beam search.
UNAPPLIED: dict[str, Any] = {
    "max_length": 20,  # which older releases of transformers saved as their default
    **dict.fromkeys(["num_beams", "num_return_sequences", "typical_p", "guidance_scale"], 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing", "remove_invalid_values"], 0),
    **dict.fromkeys(["max_time", "top_h", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"]),
    **dict.fromkeys(["constraints", "force_words_ids"]),
}


def inherited_sampling(config: Any) -> dict[str, Any]:
    """The sampling settings that a `GenerationConfig` gives. None stands for one that it leaves open."""
    settings = {key: getattr(config, key) for key in _SAME_NAME} | {"stop": config.stop_strings}
    if config.do_sample:
        settings["temperature"] = 1.0 if config.temperature is None else config.temperature
    ignored = [key for key, neutral in UNAPPLIED.items() if getattr(config, key, None) not in (None, [], neutral)]

    # `bad_words_ids` and `sequence_bias` both bias sequences of tokens. As in transformers, EOS is never a bad word.
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    words = [(word, -math.inf) for word in config.bad_words_ids or () if len(word) > 1 or word[0] not in ends]
    pairs = config.sequence_bias.items() if isinstance(config.sequence_bias, dict) else config.sequence_bias or ()
    biases: dict[int, float] = {}
    for key, sequences in ("sequence_bias", pairs), ("bad_words_ids", words):
        biases |= {tokens[0]: bias for tokens, bias in sequences if len(tokens) == 1}
        if any(len(tokens) > 1 for tokens, _ in sequences):
            ignored.append(f"the entries of {key} that have several tokens")
    forbidden = [token for token, bias in biases.items() if bias == -math.inf]
    settings["suppress_tokens"] = [*(settings["suppress_tokens"] or ()), *forbidden] or None
    settings["logit_bias"] = {token: bias for token, bias in biases.items() if bias != -math.inf} or None

    if ignored:
        _warn_once(
            f"Draftsmith does not apply these settings of the target's generation_config.json: {', '.join(ignored)}. "
            "Its answers may differ from those of transformers' generate."
        )
    return settings


@cache
def _warn_once(message: str) -> None:
    """The settings are read again for every request."""
    warn(message)
