"""Detection of a text file's encoding."""

from __future__ import annotations

import codecs
import re

import chardet

from hecopipe.data.sources import Source

UTF_8 = "UTF-8"

_READ_BYTES = 1 << 16
# UTF-32 first: its little-endian mark begins with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: UTF_8,
}
_UTF_8_LETTER = re.compile("[^\0-\x7f\u0700-\u07ff]")  # cp1252's ß“ is valid UTF-8 in that block
_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC


def declared_encoding(head: bytes) -> str | None:
    """Return the encoding shown by a byte-order mark or by UTF-16's alternating zeros, if any."""
    for mark in (mark for mark in _BOMS if head.startswith(mark)):
        return _BOMS[mark]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return None


def find_encoding(source: Source) -> str:
    """Return the encoding that a file declares, or else the likeliest."""
    if declared := declared_encoding(source.head()):
        return declared
    sample = _sample(source)
    # UTF-8 with a stray byte must be refused at that byte. Any code page would garble all of it.
    text = sample.decode(UTF_8, "ignore")
    if len(_UTF_8_LETTER.findall(text)) >= len(sample) - len(text.encode()):
        return UTF_8
    return chardet.detect(sample, encoding_era=_ERAS, prefer_superset=True)["encoding"] or UTF_8


def _sample(source: Source) -> bytes:
    """Return the first line and the non-ASCII lines; the others would only dilute the evidence."""
    sample = b"".join(source.head().splitlines()[:1])[:80].decode("ascii", "ignore").encode()
    with source.open() as file:
        while len(sample) < _READ_BYTES and (raw := file.read(_READ_BYTES)):
            lines = [] if raw.isascii() else raw.splitlines()
            sample += b"".join(b"\n" + line for line in lines if not line.isascii())
    return sample
