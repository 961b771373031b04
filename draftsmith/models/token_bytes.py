"""The bytes that a token stands for, which may be only part of a UTF-8 character."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def token_bytes(tokenizer: Any, token: int, text: str) -> list[int]:
    """Return the bytes of a token that decodes to `text`.

    Part of a character decodes to the replacement character, so its bytes are read from the vocabulary instead. That
    spells them either as one byte in hexadecimal, or in GPT-2's byte alphabet.
    """
    spelling = tokenizer.convert_ids_to_tokens(token)
    if "\N{REPLACEMENT CHARACTER}" not in text:
        return list(text.encode())
    if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
        return [int(spelling[1:-1], 16)]
    return [_BYTES[symbol] for symbol in spelling] if _BYTES.keys() >= set(spelling) else list(text.encode())
