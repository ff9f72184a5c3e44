"""Writing a reading's samples to a corpus's files, a batch at a time."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hecopipe.data import corpus
from hecopipe.data.corpus import Counts
from hecopipe.data.marking import Script, Vocabulary, mark_all, script_of
from hecopipe.data.reading import Reading, nothing_left
from hecopipe.data.rows import TAUGHT
from hecopipe.data.samples import Dialogue, Document, Place, Skipped
from hecopipe.data.text import between_words

_BATCH_CHARACTERS, _BATCH_SAMPLES = 1 << 19, 2048
_PIECE_CHARACTERS = 1 << 18


def tokenize(
    reading: Reading,
    name: str,
    vocabulary: Vocabulary,
    most_tokens: int,
    folder: Path,
    *,
    raw: bool,
) -> Counts:
    """A dialogue is cut after `most_tokens` inputs."""
    with ExitStack() as stack:
        writer = _Writer(vocabulary, most_tokens, folder, stack)
        for sample in reading:
            if isinstance(sample, Document):
                writer.add_document(sample)
            elif isinstance(sample, Dialogue):
                writer.add_dialogue(sample.place, script_of(sample, vocabulary, raw=raw))
            else:
                writer.skip(sample)
        writer.flush()
    counts = writer.counts
    if not (counts.documents or counts.dialogues):
        raise nothing_left(name, writer.first_skipped)
    counts.kinds, counts.median_tokens = dict(reading.kinds), writer.median_tokens
    return counts


class _Writer:
    def __init__(
        self, vocabulary: Vocabulary, most_tokens: int, folder: Path, stack: ExitStack
    ) -> None:
        self._vocabulary, self._most_tokens = vocabulary, most_tokens
        self._files = {
            name: stack.enter_context((folder / name).open("wb")) for name in corpus.FILES
        }
        self._pieces: list[tuple[list[int], str, list[int]]] = []  # with the tokens around each
        self._scripts: list[tuple[Place, Script]] = []
        self._waiting_characters = 0
        self._lengths: Counter[int] = Counter()
        self.counts = Counts()
        self.first_skipped: Skipped | None = None

    @property
    def median_tokens(self) -> int:
        seen = 0
        for length in sorted(self._lengths):
            if 2 * (seen := seen + self._lengths[length]) >= self.counts.dialogues:
                return length
        return 0

    def add_document(self, document: Document) -> None:
        self.counts.documents += 1
        pieces = document.pieces
        if isinstance(pieces, list) and len(whole := pieces[0]) > _PIECE_CHARACTERS:
            steps = range(0, len(whole), _PIECE_CHARACTERS)
            pieces = between_words(whole[at : at + _PIECE_CHARACTERS] for at in steps)
        before = self._vocabulary.start if document.has_ends else []
        for piece in pieces:
            self._make_room(len(piece))
            self._pieces.append((before, piece, []))
            before = []
        if document.has_ends:
            self._pieces[-1][2].extend(self._vocabulary.end)

    def add_dialogue(self, place: Place, script: Script) -> None:
        self._make_room(len(script.text))
        self._scripts.append((place, script))
        self.counts.uses_template |= script.contents is not None

    def skip(self, skipped: Skipped) -> None:
        self.first_skipped = self.first_skipped or skipped
        self.counts.skipped += 1
        self._remark(corpus.SKIPPED, skipped.place, skipped.reason)

    def flush(self) -> None:
        pieces, scripts = self._pieces, self._scripts
        self._pieces, self._scripts, self._waiting_characters = [], [], 0
        encoded = self._vocabulary.encode_all([text for _, text, _ in pieces])
        for (before, _, after), tokens in zip(pieces, encoded, strict=True):
            stream = np.array(before + tokens + after, "<u4")
            self._files[corpus.STREAM].write(stream.tobytes())
            self.counts.stream_tokens += len(stream)
        marked = mark_all([script for _, script in scripts], self._vocabulary)
        for (place, script), (tokens, is_taught) in zip(scripts, marked, strict=True):
            if not script.lacks_end and tokens[-1] not in self.counts.closing_tokens:
                self.counts.closing_tokens.append(tokens[-1])
            self._write_row(place, tokens, is_taught.nonzero()[0].tolist())

    def _write_row(self, place: Place, tokens: list[int], taught: list[int]) -> None:
        counts, most = self.counts, self._most_tokens
        if not (kept := [index for index in taught if 0 < index <= most]):
            prompt = taught[0] if taught else len(tokens)
            reason = f"its prompt has {prompt:,} tokens, which leaves no reply in --seq-len {most}"
            return self.skip(Skipped(place, reason if prompt else "it has only one token"))
        if len(tokens) > most + 1:
            counts.cut += 1
            self._remark(corpus.CUT, place, f"it needs --seq-len {len(tokens) - 1:,}")
        row = np.array(tokens[: kept[-1] + 1], "<u4")
        row[kept] |= TAUGHT
        counts.dialogues, counts.row_tokens = counts.dialogues + 1, counts.row_tokens + len(row)
        counts.taught_tokens += len(kept)
        counts.longest_tokens = max(counts.longest_tokens, len(row))
        self._lengths[len(row)] += 1
        self._files[corpus.ROWS].write(row.tobytes())
        self._files[corpus.ROW_ENDS].write(counts.row_tokens.to_bytes(8, "little"))
        return None

    def _make_room(self, characters: int) -> None:
        waiting = len(self._pieces) + len(self._scripts)
        if self._waiting_characters > _BATCH_CHARACTERS or waiting > _BATCH_SAMPLES:
            self.flush()
        self._waiting_characters += characters

    def _remark(self, file: str, place: Place, reason: str) -> None:
        fields = {"line": place.line, "reason": reason, "file": place.file, "place": str(place)}
        self._files[file].write(json.dumps(fields).encode() + b"\n")
