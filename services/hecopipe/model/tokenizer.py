"""A model's tokenizer, and its chat template."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hecopipe.errors import InputError, describe
from hecopipe.model.vetting import vetted_folder

# For a model that has none. It is saved with a model that was taught conversations in it.
_PLAIN_TEMPLATE = (
    "{{ START }}{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ turn.content | trim }}"
    "{{ eos_token or '' if turn.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        with ExitStack() as stack:
            safe = stack.enter_context(vetted_folder(folder))
            try:
                self._tokenizer: Any = _load(safe)
            except Exception as error:
                problem = f"the model's tokenizer does not load: {describe(error)}"
                raise InputError(problem) from error
            weakref.finalize(self, stack.pop_all().close)  # some copy their files when saved
        inner = self._tokenizer
        # Without its files transformers makes up a tokenizer that knows only the special tokens.
        if len(inner) <= len(inner.all_special_ids) + 1:
            raise InputError("the model has no tokenizer: save tokenizer.json beside config.json")
        self.start = [each for each in inner.encode("a")[:1] if each == inner.bos_token_id]
        self.end = [] if inner.eos_token_id is None else [inner.eos_token_id]
        self.has_template = bool(inner.chat_template)
        added = (each.content for each in inner.added_tokens_decoder.values() if each.special)
        special = sorted({*added, *inner.all_special_tokens}, key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._plain_template = _PLAIN_TEMPLATE.replace("START", "bos_token" if self.start else "''")

    def encode(self, text: str) -> list[int]:
        """Text stays text, even where it spells a special token."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        if backend := self._backend(as_text=True):
            found = [
                each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        else:
            settings = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            found = [self._tokenizer.encode(text, **settings) for text in texts]
        return list(map(self._checked, found))

    def locate_all(
        self, texts: Sequence[str], *, as_text: bool
    ) -> list[tuple[list[int], list[tuple[int, int]]]]:
        if not texts:
            return []
        if not (backend := self._backend(as_text=as_text)):
            raise InputError("prompts and chats need a model that has a tokenizer.json")
        found = backend.encode_batch(texts, add_special_tokens=False)
        return [(self._checked(each.ids), each.offsets) for each in found]

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def render(self, turns: Sequence[tuple[str, str]], *, opens_reply: bool = False) -> str:
        """A template is a program, which transformers runs in Jinja's sandbox."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                chat_template=None if self.has_template else self._plain_template,
                add_generation_prompt=opens_reply,
                tokenize=False,
            )
        except Exception as error:
            raise InputError(f"the model's chat template refuses it: {describe(error)}") from None
        return text

    def save(self, folder: Path, *, with_template: bool = False) -> None:
        if with_template and not self.has_template:
            self._tokenizer.chat_template = self._plain_template
        self._backend(as_text=False)
        self._tokenizer.save_pretrained(folder)

    def _backend(self, *, as_text: bool) -> Any:
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = as_text
        return backend

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocabulary:
            raise InputError(
                f"the tokenizer gives token {max(ids)}, but the model has only {self._vocabulary}: "
                "is it another model's tokenizer?"
            )
        return ids


def _load(folder: Path) -> Any:
    """Some byte-level tokenizers name Llama's class, which would drop their spaces. Before 5.23
    transformers knows them only by their name on the hub."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if (
        type(tokenizer).__name__ == "LlamaTokenizer"
        and (file := folder / "tokenizer.json").exists()
    ):
        decoder = json.loads(file.read_bytes()).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer
