"""Tokenizing samples, and writing them to a corpus's files."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from hecopipe.core.errors import TemplateError
from hecopipe.data import corpus
from hecopipe.data.chat import ChatFormat
from hecopipe.data.corpus import Counts, Prompt
from hecopipe.data.marking import MarkedRow, mark_chat, mark_completion
from hecopipe.data.pretemplated import ChatParser
from hecopipe.data.reading import Reading, nothing_left
from hecopipe.data.rows import TAUGHT
from hecopipe.data.samples import Dialogue, Document, Place, Skipped, Unusable
from hecopipe.data.text import between_words
from hecopipe.data.turns import teachable
from hecopipe.model.tokenizer import Tokenizer

_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 19, 2048
_PIECE_CHARACTERS = 1 << 18
_MAX_PROMPTS, _MAX_PROMPT_CHARACTERS = 16, 2000


class _NeedsTemplate(Exception):
    """Restarts tokenizing when a chat turns up in data being written without a template."""


def tokenize(
    reading: Reading, tokenizer: Tokenizer, max_tokens: int, folder: Path, *, as_chats: bool
) -> Counts:
    """Write a corpus into `folder`. A row is cut after `max_tokens` inputs.

    A model without a template gets a plain one if the data has a chat, or with `as_chats`. Its
    prompts are then put in that template too, since `generate` will put them there.
    """
    writer = _Writer(reading, tokenizer, max_tokens, folder, as_chats)
    with suppress(_NeedsTemplate), writer:
        for sample in reading:
            if isinstance(sample, Document):
                writer.add_document(sample)
            elif isinstance(sample, Dialogue):
                writer.add_dialogue(sample)
            else:
                writer.skip(sample)
        return writer.finish()
    return tokenize(reading, tokenizer, max_tokens, folder, as_chats=True)


class _Writer(ExitStack):
    def __init__(
        self, reading: Reading, tokenizer: Tokenizer, max_tokens: int, folder: Path, as_chats: bool
    ) -> None:
        super().__init__()
        self._files = {n: self.enter_context((folder / n).open("wb")) for n in corpus.FILES}
        self._reading, self._tokenizer, self._max_tokens = reading, tokenizer, max_tokens
        self._raw = reading.spec.raw
        self._as_chats = (as_chats or tokenizer.has_template) and not self._raw
        self._chat, self._parser = ChatFormat(tokenizer), ChatParser(tokenizer)
        self._pieces: list[tuple[list[int], str, list[int]]] = []  # with the tokens around each
        self._waiting_characters = 0
        self._lengths: Counter[int] = Counter()
        self._added_tokens: set[int] = set()
        self._prompt_stride = 1
        self._counts = Counts()
        self._first_skipped: Skipped | None = None

    def add_document(self, document: Document) -> None:
        tokenizer, pieces = self._tokenizer, document.pieces
        if isinstance(pieces, list) and tokenizer.special.search(pieces[0]):
            if self._add_as_chat(document.place, pieces[0]):
                return
            self._reading.note(["what spells a special token is taught as text"])
        self._counts.documents += 1
        if isinstance(pieces, list) and len(whole := pieces[0]) > _PIECE_CHARACTERS:
            steps = range(0, len(whole), _PIECE_CHARACTERS)
            pieces = between_words(whole[at : at + _PIECE_CHARACTERS] for at in steps)
        before = tokenizer.start if document.has_ends else []
        for piece in pieces:
            if self._waiting_characters > _BATCH_CHARACTERS or len(self._pieces) > _BATCH_PIECES:
                self._write_pieces()
            self._waiting_characters += len(piece)
            self._pieces.append((before, piece, []))
            before = []
        if document.has_ends:
            self._pieces[-1][2].extend(tokenizer.end)
            self._added_tokens.update(tokenizer.end)

    def add_dialogue(self, dialogue: Dialogue) -> None:
        counts, limit = self._counts, self._max_tokens
        has_system = dialogue.turns[0].role == "system"
        is_chat = dialogue.joint is None or self._as_chats or (has_system and not self._raw)
        if is_chat and not (self._as_chats or self._raw):
            raise _NeedsTemplate
        try:
            if is_chat:
                marked = mark_chat(dialogue, self._chat, self._tokenizer, limit)
            else:
                marked = mark_completion(dialogue, self._tokenizer)
        except TemplateError as error:
            return self.skip(Skipped(dialogue.place, str(error)))
        if not (rows := [row for row in marked.rows if self._write_row(row)]):
            prompt = marked.rows[0].replies[0].start
            reason = f"its prompt has {prompt:,} tokens, which leaves no reply in --seq-len {limit}"
            return self.skip(Skipped(dialogue.place, reason if prompt else "it has only one token"))
        if (longest := max(len(row.tokens) for row in marked.rows)) > limit + 1:
            counts.cut += 1
            self._remark(corpus.CUT, dialogue.place, f"it needs --seq-len {longest - 1:,}")
        self._reading.note(marked.notes)
        self._keep_prompt(dialogue, rows[0], is_chat)
        counts.dialogues += 1
        counts.uses_template |= is_chat
        self._files[corpus.DIALOGUE_ENDS].write(self._lengths.total().to_bytes(8, "little"))
        return None

    def skip(self, skipped: Skipped) -> None:
        self._first_skipped = self._first_skipped or skipped
        self._counts.skipped += 1
        self._remark(corpus.SKIPPED, skipped.place, skipped.reason)

    def finish(self) -> Counts:
        self._write_pieces()
        counts = self._counts
        if not (counts.documents or counts.dialogues):
            raise nothing_left(self._reading.name, self._first_skipped)
        counts.kinds, counts.notes = dict(self._reading.kinds), dict(self._reading.notes)
        counts.added_tokens = sorted(self._added_tokens)
        seen, rows = 0, self._lengths.total()
        for counts.median_tokens in sorted(self._lengths):
            if 2 * (seen := seen + self._lengths[counts.median_tokens]) >= rows:
                break
        return counts

    def _add_as_chat(self, place: Place, text: str) -> bool:
        uses_own_template = self._tokenizer.has_template and not self._raw
        if not (uses_own_template and (turns := self._parser.parse(text))):
            return False
        notes = {"a text that is a whole chat in the model's own template is read as that chat"}
        try:
            self.add_dialogue(Dialogue(place, teachable(turns, notes)))
        except Unusable as reason:
            self.skip(Skipped(place, str(reason)))
        self._reading.note(notes)
        return True

    def _write_pieces(self) -> None:
        pieces, self._pieces, self._waiting_characters = self._pieces, [], 0
        encoded = self._tokenizer.encode_all([text for _, text, _ in pieces])
        for (before, _, after), tokens in zip(pieces, encoded, strict=True):
            stream = np.array(before + tokens + after, "<u4")
            self._files[corpus.STREAM].write(stream.tobytes())
            self._counts.stream_tokens += len(stream)

    def _write_row(self, marked: MarkedRow) -> bool:
        """Write as much of a row as fits, and return whether that includes any of a reply."""
        counts, tokens, added = self._counts, marked.tokens, self._tokenizer.added
        kept = [index for reply in marked.replies for index in reply]
        if not (kept := [index for index in kept if 0 < index <= self._max_tokens]):
            return False
        row = np.array(tokens[: kept[-1] + 1], "<u4")
        row[kept] |= TAUGHT
        self._added_tokens.update(tokens[index] for index in kept if tokens[index] in added)
        closing = {tokens[reply[-1]] for reply in marked.replies if reply}.intersection(added)
        counts.closing_tokens += sorted(closing.difference(counts.closing_tokens))
        counts.row_tokens += len(row)
        counts.taught_tokens += len(kept)
        counts.longest_tokens = max(counts.longest_tokens, len(row))
        self._lengths[len(row)] += 1
        self._files[corpus.ROWS].write(row.tobytes())
        self._files[corpus.ROW_ENDS].write(counts.row_tokens.to_bytes(8, "little"))
        return True

    def _keep_prompt(self, dialogue: Dialogue, row: MarkedRow, is_chat: bool) -> None:
        """Keep the first prompts of a few dialogues, evenly spread over a file of any length."""
        prompts = self._counts.prompts
        if self._counts.dialogues % self._prompt_stride:
            return
        index = next(index for index, turn in enumerate(dialogue.turns) if turn.is_taught)
        system, asked, reply = (dialogue.turns[each] for each in (0, index - 1, index))
        prompts.append(
            Prompt(
                prompt=asked.content[:_MAX_PROMPT_CHARACTERS],
                expected=reply.content[:_MAX_PROMPT_CHARACTERS],
                system=system.content[:_MAX_PROMPT_CHARACTERS] * (system.role == "system"),
                tokens=row.tokens[: row.replies[0].start],
                reply_tokens=len(row.replies[0]),
                is_raw=self._raw and not is_chat,
            )
        )
        if len(prompts) == _MAX_PROMPTS:
            del prompts[1::2]
            self._prompt_stride *= 2

    def _remark(self, file: str, place: Place, reason: str) -> None:
        fields = {"line": place.line, "reason": reason, "file": place.file, "place": str(place)}
        self._files[file].write(json.dumps(fields).encode() + b"\n")
