"""Reading a text file as people save it, a piece at a time."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from hecopipe.errors import InputError

_READ_BYTES = 1 << 18
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DOS_END_OF_FILE = "\x1a"


def read_text(path: Path, name: str) -> Iterator[str]:
    """Pieces of the text, cut between words, with "\\n" for every kind of line end."""
    rest, has_text = "", False
    for piece in decode_text(path, name):
        has_text = has_text or bool(piece.strip())
        rest += piece
        if len(rest) >= _READ_BYTES:
            cut = _word_boundary(rest)
            yield rest[:cut]
            rest = rest[cut:]
    if not has_text:
        raise InputError(f"{name} is empty: there is no text to train on")
    yield rest.removesuffix(_DOS_END_OF_FILE)


def decode_text(path: Path, name: str) -> Iterator[str]:
    """The text in pieces of any size, without byte-order marks."""
    with path.open("rb") as file:
        raw = file.read(_READ_BYTES)
        encoding = next((e for mark, e in _MARKS.items() if raw.startswith(mark)), "utf-8")
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        while True:
            try:
                text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "ignore")
                line += newlines.decode(before, final=True).count("\n")
                raise InputError(
                    f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not "
                    f"{encoding.upper()} text. Save the file as UTF-8"
                ) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{name}, line {line}: a NUL byte, so this is binary, or UTF-16 without its "
                    "byte-order mark. Save the file as UTF-8 text"
                )
            line += text.count("\n")
            # Files that were joined end to end have marks in the middle too.
            yield text.replace("\ufeff", "")
            if not raw:
                return
            raw = file.read(_READ_BYTES)


def _word_boundary(text: str) -> int:
    """Just before the last run of spaces, where tokenizers start a new word anyway."""
    return len(text[: max(text.rfind(" "), 0)].rstrip()) or len(text)
