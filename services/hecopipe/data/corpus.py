"""Data as tokens, in a folder of memory-mapped files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecopipe.data.rows import JoinedRows, MarkedRows, PackedRows, Rows, hold_out_evenly
from hecopipe.errors import InputError
from hecopipe.stored import from_json

STREAM, ROWS, ROW_ENDS = "documents.tokens", "dialogues.tokens", "dialogues.ends"
SKIPPED, CUT, COUNTS = "skipped.jsonl", "cut.jsonl", "counts.json"
FILES = STREAM, ROWS, ROW_ENDS, SKIPPED, CUT


@dataclass
class Counts:
    kinds: dict[str, int] = field(default_factory=dict)
    documents: int = 0
    stream_tokens: int = 0
    # The rest is of dialogues.
    dialogues: int = 0
    row_tokens: int = 0
    taught_tokens: int = 0
    median_tokens: int = 0
    longest_tokens: int = 0
    uses_template: bool = False
    closing_tokens: list[int] = field(default_factory=list)  # that end a reply in the template
    skipped: int = 0
    cut: int = 0


class Corpus:
    """Documents are packed into rows of `seq_len`. A dialogue is a row of its own."""

    def __init__(self, folder: Path, name: str, seq_len: int) -> None:
        self._folder, self.name = folder, name
        self.counts = counts = from_json(Counts, (folder / COUNTS).read_text())
        if not counts.dialogues and counts.stream_tokens < 2:
            raise InputError(f"{name} has fewer than two tokens: there is nothing to predict")
        self.packed = PackedRows(_mapped(folder / STREAM, "<u4"), seq_len)
        self.marked = MarkedRows(_mapped(folder / ROWS, "<u4"), _mapped(folder / ROW_ENDS, "<u8"))
        self.rows: Rows = JoinedRows(self.packed, self.marked)
        self.tokens = counts.stream_tokens + counts.row_tokens
        self.target_tokens = max(0, counts.stream_tokens - 1) + counts.taught_tokens
        self.longest_row = max(seq_len if len(self.packed) else 0, counts.longest_tokens - 1)
        self.mean_row = max(1.0, (self.tokens - counts.dialogues) / len(self.rows))

    def hold_out(self) -> tuple[Rows, Rows]:
        """Rows to train on, and rows to evaluate on."""
        if not self.counts.dialogues:
            return self.packed.hold_out(self.name)
        return hold_out_evenly(self.rows, self.mean_row, self.name)

    def remarks(self, file: str) -> Iterator[dict[str, Any]]:
        """On what was SKIPPED, or CUT."""
        with (self._folder / file).open() as lines:
            yield from map(json.loads, lines)


def _mapped(path: Path, kind: str) -> NDArray[Any]:
    return np.memmap(path, kind, "r") if path.stat().st_size else np.zeros(0, kind)
