"""Tokenized data, in a folder of memory-mapped files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.errors import InputError
from hecopipe.data.rows import JoinedRows, MarkedRows, PackedRows, TokenDataset, hold_out_evenly
from hecopipe.storage.stored import from_json

STREAM, ROWS, ROW_ENDS = "documents.tokens", "dialogues.tokens", "dialogues.ends"
DIALOGUE_ENDS = "dialogues.rows"
SKIPPED, CUT, COUNTS = "skipped.jsonl", "cut.jsonl", "counts.json"
FILES = STREAM, ROWS, ROW_ENDS, DIALOGUE_ENDS, SKIPPED, CUT


@dataclass(frozen=True)
class Prompt:
    """Holds a prompt from the data and its expected reply, for trying out the trained model."""

    prompt: str
    expected: str
    system: str
    tokens: list[int]
    reply_tokens: int
    is_raw: bool


@dataclass
class Counts:
    kinds: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    added_tokens: list[int] = field(default_factory=list)  # the tokenizer's, that occur as targets
    documents: int = 0
    stream_tokens: int = 0
    # The remaining fields describe dialogues.
    dialogues: int = 0
    row_tokens: int = 0
    taught_tokens: int = 0
    median_tokens: int = 0
    longest_tokens: int = 0
    uses_template: bool = False
    closing_tokens: list[int] = field(default_factory=list)  # that end a reply in the template
    prompts: list[Prompt] = field(default_factory=list)
    skipped: int = 0
    cut: int = 0


class Corpus:
    """Serves tokenized data as rows: documents packed to `seq_len`, then the dialogues' rows."""

    def __init__(self, folder: Path, name: str, seq_len: int) -> None:
        self._folder, self.name = folder, name
        self.counts = counts = from_json(Counts, (folder / COUNTS).read_text())
        if not counts.dialogues and counts.stream_tokens < 2:
            raise InputError(f"{name} has fewer than two tokens: there is nothing to predict")
        self.packed = PackedRows(_mapped(folder / STREAM, "<u4"), seq_len)
        self.marked = MarkedRows(_mapped(folder / ROWS, "<u4"), _mapped(folder / ROW_ENDS, "<u8"))
        self.rows: TokenDataset = JoinedRows(self.packed, self.marked)
        self.tokens = counts.stream_tokens + counts.row_tokens
        self.target_tokens = max(0, counts.stream_tokens - 1) + counts.taught_tokens
        self.longest_row = max(seq_len if len(self.packed) else 0, counts.longest_tokens - 1)
        self.mean_row = max(1.0, (self.tokens - len(self.marked)) / len(self.rows))

    def hold_out(self) -> tuple[TokenDataset, TokenDataset]:
        """Split the rows into a training set and an evaluation set."""
        if not self.counts.dialogues:
            return self.packed.hold_out(self.name)
        # A chat's rows stay together, since each holds the replies of those before it.
        ends = _mapped(self._folder / DIALOGUE_ENDS, "<u8").astype(np.intp)
        sizes = np.concatenate([np.ones(len(self.packed), np.intp), np.diff(ends, prepend=0)])
        return hold_out_evenly(self.rows, self.mean_row, self.name, sizes)

    def remarks(self, file: str) -> Iterator[dict[str, Any]]:
        """Yield the place and reason of each record that is listed in `SKIPPED` or `CUT`."""
        with (self._folder / file).open() as lines:
            yield from map(json.loads, lines)


def _mapped(path: Path, kind: str) -> NDArray[Any]:
    return np.memmap(path, kind, "r") if path.stat().st_size else np.zeros(0, kind)
