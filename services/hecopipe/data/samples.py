"""The types of what a data file holds, whatever its format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hecopipe.core.errors import InputError

MAX_RECORD_CHARACTERS = 4_000_000

Tools = tuple[Mapping[str, Any], ...]  # JSON schemas, as transformers and OpenAI take them


class Place(NamedTuple):
    file: str
    line: int = 0  # or a row of a Parquet file or a sheet; 0 for the whole file
    record: int = 0  # in a JSON array, which may be one line
    unit: str = "line"

    def __str__(self) -> str:
        line = f", {self.unit} {self.line}" if self.line else ""
        return self.file + line + (f" (record {self.record})" if self.record else "")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self}: {problem}")

    def too_long(self, advice: str = "split it up") -> InputError:
        return self.error(f"a record may have {MAX_RECORD_CHARACTERS:,} characters: {advice}")


class Unusable(Exception):
    """Signals a well-formed record that cannot be trained on. It is skipped and reported."""


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


class Turn(NamedTuple):
    role: str
    content: str
    is_taught: bool = False  # whether its tokens count in the loss
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's turn answers


@dataclass(frozen=True)
class Document:
    """Holds running text, all of which counts in the loss."""

    place: Place
    pieces: Iterable[str]
    has_ends: bool = True  # a single plain file is a stream, without start and end tokens


@dataclass(frozen=True)
class Dialogue:
    """Holds a chat, or a prompt and its completion. Its last turn counts in the loss."""

    place: Place
    turns: tuple[Turn, ...]
    # For a prompt and its completion: what joins them where there is no chat template.
    joint: Literal["", "\n"] | None = None
    tools: Tools = ()


@dataclass(frozen=True)
class Skipped:
    place: Place
    reason: str


Sample = Document | Dialogue | Skipped
