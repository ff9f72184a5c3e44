"""Streaming reader for JSON Lines, JSON arrays and concatenated JSON values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from hecopipe.data.samples import MAX_RECORD_CHARACTERS, Place
from hecopipe.data.values import Number

_SEPARATORS = re.compile(r"[\s,]*")
_OPENS_WITH_A_TURN = re.compile(
    r'\[\s*\{\s*("(content|value)"\s*:\s*"([^"\\]|\\.)*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|user|human|assistant|gpt)"',
    re.IGNORECASE,
)
_LOOK_AHEAD = 1 << 16
_decode = json.JSONDecoder(parse_float=Number).raw_decode


class _Cursor:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self.text, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while True:
            gap = _SEPARATORS.match(self.text, self.at)
            assert gap is not None
            self.move_to(gap.end())
            if len(self.text) - self.at > _LOOK_AHEAD or not self._refill():
                return self.text[self.at : self.at + 1]

    def take(self, record: int) -> tuple[Place, Any]:
        place = Place(self._name, self.line, record)
        while True:
            try:
                value, end = _decode(self.text, self.at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if is_open and len(self.text) - self.at > MAX_RECORD_CHARACTERS:
                    raise place.too_long("give JSON Lines, or a plain array") from None
                if not (is_open and self._refill()):
                    raise place.error(self._explain(error)) from None
            except (RecursionError, ValueError):
                raise place.error("this JSON is nested too deeply, or has a huge number") from None
            else:
                if end - self.at > MAX_RECORD_CHARACTERS:
                    raise place.too_long()
                self.move_to(end)
                return place, value

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def _refill(self) -> bool:
        if (piece := next(self._pieces, None)) is not None:
            self.text, self.at = self.text[self.at :] + piece, 0
        return piece is not None

    def _explain(self, error: json.JSONDecodeError) -> str:
        further = self.text.count("\n", self.at, error.pos)
        where = (
            f"line {self.line + further}" if further else f"its character {error.pos - self.at + 1}"
        )
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"this is not valid JSON ({problem[0].lower()}{problem[1:]}, at {where})"


def json_records(pieces: Iterator[str], name: str) -> Iterator[tuple[Place, Any]]:
    """Yield each top-level value, or an array's elements unless they are one chat's turns."""
    cursor = _Cursor(pieces, name)
    while first := cursor.peek():
        if first != "[" or _OPENS_WITH_A_TURN.match(cursor.text, cursor.at):
            yield cursor.take(0)
            continue
        cursor.move_to(cursor.at + 1)
        count = 0
        while (first := cursor.peek()) != "]":
            if not first:
                end = Place(name, cursor.line)
                raise end.error("the file ends inside an array: is it cut short?")
            yield cursor.take(count := count + 1)
        cursor.move_to(cursor.at + 1)
