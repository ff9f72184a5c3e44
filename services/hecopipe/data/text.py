"""Reading a text file as people save it, a piece at a time."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.data.encodings import find_encoding
from hecopipe.data.sources import Source

_READ_BYTES = 1 << 18
_DOS_END_OF_FILE = "\x1a"


def decode_text(path: Path, name: str) -> Iterator[str]:
    source = Source.of(path, name)
    return decoded(source, find_encoding(source))


def between_words(pieces: Iterable[str]) -> Iterator[str]:
    """Yield the same text in pieces cut before a run of spaces, where tokenizers split anyway."""
    rest = ""
    for piece in pieces:
        rest += piece
        if len(rest) >= _READ_BYTES:
            cut = len(rest[: max(rest.rfind(" "), 0)].rstrip()) or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def decoded(source: Source, encoding: str) -> Iterator[str]:
    """Yield a file's text in pieces, without byte-order marks and with "\\n" for line ends."""
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, name = 1, source.name
    with source.open() as file:
        raw = file.read(_READ_BYTES)
        while True:
            following = file.read(_READ_BYTES)
            try:
                text = newlines.decode(decoder.decode(raw, not following), final=not following)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(encoding, "ignore")
                line += newlines.decode(before, final=True).count("\n")
                raise InputError(
                    f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not "
                    f"{encoding} text. Save the file as UTF-8, or name its --encoding"
                ) from None
            except UnicodeError as error:
                raise InputError(f"{name} is not {encoding} text: {error}") from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(f"{name}, line {line}: a NUL byte, so this is not text")
            line += text.count("\n")
            text = text.replace("\ufeff", "")  # files that were joined have marks in the middle
            if not following:
                yield text.removesuffix(_DOS_END_OF_FILE)
                return
            yield text
            raw = following
