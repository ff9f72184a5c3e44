"""A model's tokenizer, and its chat template."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hecopipe.core.errors import InputError, TemplateError, describe
from hecopipe.model import template
from hecopipe.model.config import end_tokens
from hecopipe.model.sanitizing import sanitized_folder
from hecopipe.model.tokenizer_files import load_tokenizer, save_tokenizer

# The chat template for a model that has none. It is exported if the model was trained on chats.
_PLAIN_TEMPLATE = (
    "{{ START }}{{ 'Tools:\\n' ~ (tools | tojson) ~ '\\n\\n' if tools }}"
    "{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ (turn.content or '') | trim }}"
    "{% for call in turn.tool_calls or [] %}"
    "{{ '\\n' if turn.content or not loop.first }}Call: {{ call.function | tojson }}{% endfor %}"
    "{{ eos_token or '' if turn.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_PROBE = "Is this shown?"


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        """Load the tokenizer of a model that has embeddings for `vocabulary` tokens."""
        self._vocabulary = vocabulary
        with ExitStack() as stack:
            self._folder = stack.enter_context(sanitized_folder(folder))
            try:
                self._tokenizer: Any = load_tokenizer(self._folder)
            except Exception as error:
                problem = f"the model's tokenizer does not load: {describe(error)}"
                raise InputError(problem) from error
            weakref.finalize(self, stack.pop_all().close)
        inner = self._tokenizer
        # Without its files transformers makes up a tokenizer that knows only the special tokens.
        if len(inner) <= len(inner.all_special_ids) + 1:
            raise InputError("the model has no tokenizer: save tokenizer.json beside config.json")
        self._start = [each for each in inner.encode("a")[:1] if each == inner.bos_token_id]
        self.end_ids: list[int] = [] if inner.eos_token_id is None else [inner.eos_token_id]
        self.start_text, self.end_text = inner.bos_token or "", inner.eos_token or ""
        self.has_template = bool(inner.chat_template)
        added = inner.added_tokens_decoder
        self.added = frozenset({*added, *self.end_ids})  # on top of the trained vocabulary
        stops = {added[each].content for each in end_tokens(folder) if each in added}
        special = (each.content for each in added.values() if each.special)
        self.stops = _any_of({*stops, self.end_text})  # the tokens that end generation
        self.special = _any_of({*special, *stops, *inner.all_special_tokens})
        self._parts_needed: dict[str, bool] = {}  # by template
        self._named_tokens = inner.special_tokens_map
        start = "bos_token" if self._start else "''"
        self._plain_template = _PLAIN_TEMPLATE.replace("START", start)

    @property
    def backend(self) -> Any:
        """The `tokenizers` library's object, or None for a tokenizer that is written in Python."""
        return getattr(self._tokenizer, "backend_tokenizer", None)

    @property
    def start(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        return self._checked(self._start)

    @property
    def end(self) -> list[int]:
        return self._checked(self.end_ids)

    def encode(self, text: str) -> list[int]:
        """Return a text's token IDs. Text that spells a special token is encoded as plain text."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str], *, as_text: bool = True) -> list[list[int]]:
        if backend := self.backend:
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = as_text
            found = [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            settings = {"add_special_tokens": False, "split_special_tokens": as_text}
            found = [self._tokenizer.encode(text, verbose=False, **settings) for text in texts]
        return list(map(self._checked, found))

    def decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def template(self, tools: Any = None) -> str:
        """Return the text of the model's chat template, or of a plain one."""
        if not self.has_template:
            return self._plain_template
        try:
            return str(self._tokenizer.get_chat_template(None, tools))
        except ValueError:
            raise InputError('the model has several chat templates: name one "default"') from None

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Apply the chat template as `apply_chat_template` would."""
        text = self.template(variables.get("tools"))
        if "image" in text and self._needs_parts(text):
            messages = list(map(_in_parts, messages))
        return template.render(text, messages, **self._named_tokens, **variables)

    def _needs_parts(self, text: str) -> bool:
        """Return whether a multimodal template shows a turn's content only as a list of parts."""
        if text not in self._parts_needed:
            turn, shown = {"role": "user", "content": _PROBE}, []
            for each in (turn, _in_parts(turn)):
                try:
                    shown.append(_PROBE in template.render(text, [each], **self._named_tokens))
                except TemplateError:
                    shown.append(False)
            self._parts_needed[text] = shown == [False, True]
        return self._parts_needed[text]

    def save(self, folder: Path, *, with_template: bool = False) -> None:
        is_plain = with_template and not self.has_template
        save_tokenizer(self._tokenizer, self._folder, folder, self._plain_template * is_plain)

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and (token := max(ids)) >= self._vocabulary:
            raise InputError(
                f"the tokenizer gives token {token} ({self.decode([token])[:40]!r}), but the model "
                f"has embeddings for only {self._vocabulary}: use the model's own tokenizer, or "
                "resize its embeddings"
            )
        return ids


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": [{"type": "text", "text": turn.get("content") or ""}]}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
