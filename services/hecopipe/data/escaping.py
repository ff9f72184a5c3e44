"""Escaping a user's text, so that what spells a special token is tokenized as plain text."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping
from typing import Any

from hecopipe.model.tokenizer import Tokenizer

# No file can hold this by chance or by design, and templates and JSON pass it on unchanged.
NONCE = "@" + secrets.token_hex(8)
_ESCAPED = re.compile(f"{NONCE}x([0-9a-f]+)@")


def escape(value: Any, special: re.Pattern[str]) -> Any:
    """Hide each spelling of a special token in a user's text or JSON, until it is encoded."""
    if isinstance(value, str):
        return special.sub(lambda match: f"{NONCE}x{match[0].encode().hex()}@", value)
    if isinstance(value, Mapping):
        return {escape(key, special): escape(each, special) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escape(each, special) for each in value]
    return value


def encode_escaped(text: str, tokenizer: Tokenizer) -> list[int]:
    """Encode a template's output. Its own special tokens become tokens, and the user's do not."""
    if NONCE not in text:
        return tokenizer.encode_all([text], as_text=False)[0]
    tokens: list[int] = []
    for index, piece in enumerate(re.split(f"({tokenizer.special.pattern})", text)):
        piece = _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
        tokens += tokenizer.encode_all([piece], as_text=index % 2 == 0)[0]
    return tokens
