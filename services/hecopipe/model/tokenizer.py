"""A model's tokenizer."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from hecopipe.errors import InputError, describe
from hecopipe.model.vetting import vetted_folder


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        with ExitStack() as stack:
            safe = stack.enter_context(vetted_folder(folder))
            try:
                self._tokenizer: Any = AutoTokenizer.from_pretrained(safe, trust_remote_code=False)
            except Exception as error:
                problem = f"the model's tokenizer does not load: {describe(error)}"
                raise InputError(problem) from error
            weakref.finalize(self, stack.pop_all().close)  # some copy their files when saved
        # Without its files transformers makes up a tokenizer that knows only the special tokens.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise InputError("the model has no tokenizer: save tokenizer.json beside config.json")

    def encode(self, text: str) -> list[int]:
        """Text stays text, even where it spells a special token."""
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        if ids and max(ids) >= self._vocabulary:
            raise InputError(
                f"the tokenizer gives token {max(ids)}, but the model has only {self._vocabulary}: "
                "is it another model's tokenizer?"
            )
        return ids

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
