"""What the data code needs of a model's tokenizer, and how a user's text stays text in it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

# No file can hold this by chance or by design, and templates and JSON pass it on unchanged.
NONCE = "@" + secrets.token_hex(8)
_ESCAPED = re.compile(f"{NONCE}x([0-9a-f]+)@")


class Vocabulary(Protocol):
    added: frozenset[int]  # tokens that were added to the tokenizer, such as a template's markers
    has_template: bool
    special: re.Pattern[str]
    stops: re.Pattern[str]  # the tokens at which the model stops generating
    start_text: str
    end_text: str

    @property
    def start(self) -> list[int]: ...

    @property
    def end(self) -> list[int]: ...

    def encode_all(self, texts: Sequence[str], *, as_text: bool = True) -> list[list[int]]:
        """Unless `as_text`, what spells a special token becomes one."""

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Apply the chat template, or raise `TemplateError`."""


def escape(value: Any, special: re.Pattern[str]) -> Any:
    """Hide each spelling of a special token in a user's text or JSON, until it is encoded."""
    if isinstance(value, str):
        return special.sub(lambda match: f"{NONCE}x{match[0].encode().hex()}@", value)
    if isinstance(value, Mapping):
        return {escape(key, special): escape(each, special) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escape(each, special) for each in value]
    return value


def encode_escaped(text: str, vocabulary: Vocabulary) -> list[int]:
    """Encode a template's output. Its own special tokens become tokens, and the user's do not."""
    if NONCE not in text:
        return vocabulary.encode_all([text], as_text=False)[0]
    tokens: list[int] = []
    for index, piece in enumerate(re.split(f"({vocabulary.special.pattern})", text)):
        piece = _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
        tokens += vocabulary.encode_all([piece], as_text=index % 2 == 0)[0]
    return tokens
