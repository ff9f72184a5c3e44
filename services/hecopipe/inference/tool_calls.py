"""Reading tool calls out of a model's reply.

Each family writes them in its own way. That way is learned from the chat template, by having it
write one call whose name, keys and values are markers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from hecopipe.core.errors import TemplateError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.escaping import NONCE
from hecopipe.data.samples import ToolCall, Tools, Turn
from hecopipe.inference.call_arguments import Delimiters, reader_for
from hecopipe.inference.stop_scanner import StopScanner

_NAME, *_PAIRS = (f"{NONCE}_{each}" for each in ("name", "a", "x", "b", "y"))
_MARKERS = re.compile("|".join((_NAME, *_PAIRS)))
_THOUGHTS = re.compile(r"(?s)\A.*</\w*:?think\w*>")
_HEAD_CHARACTERS = 9  # of those before a name, which a reply's later calls have too


class CallFormat:
    def __init__(self, chat: ChatFormat) -> None:
        call = ToolCall(_NAME, dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True)))
        reply = chat.exchange([Turn("user", "?"), Turn("assistant", "", calls=(call,))]).reply
        if _MARKERS.findall(reply)[-5:] != [_NAME, *_PAIRS]:
            raise TemplateError("the model's chat template names a tool after its arguments")
        *_, head, before, assign, between, _, closing = pieces = _MARKERS.split(reply)
        self._read = reader_for(Delimiters(before, assign, between, closing))
        self._opening, self._thoughtless = pieces[0], _THOUGHTS.sub("", pieces[0]).lstrip()
        # What ends the name, or the model could go on to a longer one.
        self._after_name = pieces[1].rpartition("{")[0].rstrip() or pieces[1][:1]
        tail = "".join(head.split())[-_HEAD_CHARACTERS:]
        # Python's calls follow each other with nothing that marks them.
        self._head = r"\b" if before == "(" else "".join(re.escape(each) + r"\s*" for each in tail)

    def start(self, name: str) -> str:
        """Return the text with which a reply must begin to call this tool, or any."""
        return self._opening + name + self._after_name if name else self._opening.rstrip(" ")

    def reader(self, tools: Tools, special: re.Pattern[str], begun: str | None) -> CallReader:
        """Begin to read a reply. `begun` is the name that was given to `start`, if one was."""
        functions = {each["function"]["name"]: each["function"] for each in tools}
        functions = {begun: functions[begun]} if begun else functions
        starts = self._thoughtless.split()[:1] or [*functions]
        reader = CallReader(self, functions, StopScanner(starts), special)
        if begun is not None:
            reader.feed(_THOUGHTS.sub("", self.start(begun)).lstrip(), is_last=False)
        return reader

    def parse(self, text: str, functions: Mapping[str, Any]) -> Iterator[ToolCall]:
        """Yield the well-formed calls to these functions, which are given by name."""
        names = "|".join(map(re.escape, sorted(functions, key=len, reverse=True)))
        head, position = re.compile(f"{self._head}({names})(?![\\w-])"), 0
        while found := head.search(text, position):
            position = found.end()
            with suppress(ValueError, TypeError, RecursionError):
                arguments, length = self._read(text[position:], _string_keys(functions[found[1]]))
                position += length
                json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
                yield ToolCall(found[1], arguments)


class CallReader:
    """Gets a reply's text with its special tokens, and holds back all from where a call begins."""

    def __init__(
        self,
        form: CallFormat,
        functions: Mapping[str, Any],
        scanner: StopScanner,
        special: re.Pattern[str],
    ) -> None:
        self._form, self._functions, self._scanner, self._special = (
            form,
            functions,
            scanner,
            special,
        )
        self.calls: list[ToolCall] = []

    def feed(self, text: str, *, is_last: bool) -> str:
        """Return the text to show. At the end, what holds no call is text after all."""
        shown = self._scanner.feed(text, is_last=is_last)
        if is_last:
            held = self._scanner.held
            answer = _THOUGHTS.sub("", held)  # a call that is only thought of is not made
            self.calls = list(self._form.parse(answer, self._functions))
            shown += held.removesuffix(answer) if self.calls else held
        return self._special.sub("", shown)


def _string_keys(function: Mapping[str, Any]) -> list[str]:
    with suppress(KeyError, TypeError, AttributeError):
        return [
            key for key, each in function["parameters"]["properties"].items() if _is_string(each)
        ]
    return []


def _is_string(schema: Any) -> bool:
    """Return whether a JSON schema allows strings."""
    if not isinstance(schema, dict):
        return False
    has_words = any(isinstance(each, str) for each in schema.get("enum", ()))
    choices = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
    return has_words or "string" in schema.get("type", ()) or any(map(_is_string, choices))
