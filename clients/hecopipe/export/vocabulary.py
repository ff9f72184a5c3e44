"""A byte-level BPE tokenizer, as GGUF describes it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from hecopipe.core.errors import InputError
from hecopipe.model.config import end_tokens
from hecopipe.model.tokenizer import Tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PROBE = (
    "It's 1234567 o'CLOCK, I'LL say:camelCase (x)/y!\n\n  e\u0301t\u00e9 \u4e2d\u6587 3.14\t\r\n  "
)


def not_covered(what: str) -> InputError:
    return InputError(
        f"--gguf does not cover {what}. llama.cpp's convert_hf_to_gguf.py may: give it the run's "
        "model/ folder"
    )


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self.tokenizer = tokenizer = Tokenizer(folder, size)
        self._size, backend = size, tokenizer.backend
        self._described: dict[str, Any] = json.loads(backend.to_str()) if backend else {}
        is_bpe = self._described.get("model", {}).get("type") == "BPE" and backend.pre_tokenizer
        split = backend.pre_tokenizer.pre_tokenize_str(_PROBE) if is_bpe else None
        known = (
            name
            for name, each in _pre_tokenizers().items()
            if each.pre_tokenize_str(_PROBE) == split
        )
        if not (name := next(known, "")):
            raise not_covered(
                "the model's tokenizer, which is not GPT-2's, Llama 3's, Qwen's or SmolLM's kind"
            )
        self._pre_tokenizer = name
        self.end_ids = list(dict.fromkeys([*tokenizer.end_ids, *end_tokens(folder)]))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        model, tokenizer = self._described["model"], self.tokenizer
        tokens = {number: (text, TokenType.NORMAL) for text, number in model["vocab"].items()}
        for each in self._described["added_tokens"]:
            is_control = each["special"] or each["id"] in self.end_ids
            kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
            tokens[each["id"]] = each["content"], kind
        listed = [tokens.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(self._size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list([text for text, _ in listed])
        writer.add_token_types([kind for _, kind in listed])
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        # llama.cpp stops at a token in any of these three roles.
        roles = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(roles, self.end_ids, strict=False):
            add(token)
        numbers = {text: number for number, (text, _) in tokens.items()}
        for token in [numbers[tokenizer.start_text]] if tokenizer.start_text else self.end_ids[:1]:
            writer.add_bos_token_id(token)
        writer.add_add_bos_token(bool(tokenizer.start))
        if tokenizer.has_template:
            writer.add_chat_template(tokenizer.template())


def _pre_tokenizers() -> dict[str, Any]:
    """Return the ways to split text that llama.cpp has, by its names for them."""
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)

    def by_words(digits: str) -> Any:
        split = pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([split, as_bytes])

    return {
        "gpt-2": plain,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain]),
        "llama-bpe": by_words(r"\p{N}{1,3}"),
        "qwen2": by_words(r"\p{N}"),
    }
