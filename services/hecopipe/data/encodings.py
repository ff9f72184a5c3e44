"""Which encoding a text file is in."""

from __future__ import annotations

import codecs
import re

from hecopipe.data.sources import Source

UTF_8, WINDOWS = "UTF-8", "Windows-1252"

_READ_BYTES = 1 << 18
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: UTF_8,
}
# What other code pages look like as Windows-1252: words of accented letters only, symbols inside
# words, and bytes that it lacks.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[A-Za-z][\x83\x87\x88\xa1\xa3\xa5\xaf\xb3\xb9\xbc\xbe\xbf\xd7\xf7][a-z\xe0-\xff]"
)
_SURELY_UTF_8, _STRAY_BYTE = re.compile("[\x80-\u017f\u2000-\u20ff]"), re.compile("[\udc80-\udcff]")


def declared_encoding(head: bytes) -> str | None:
    """By its byte-order mark, or by the zeros that UTF-16 has in every other place."""
    for mark in (mark for mark in _MARKS if head.startswith(mark)):
        return _MARKS[mark]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return None


def find_encoding(source: Source) -> str:
    """UTF-8 where nothing else is likely, so that reading names the byte at fault."""
    return declared_encoding(source.head()) or (WINDOWS if _is_western(source) else UTF_8)


def _is_western(source: Source) -> bool:
    """A pair of its characters, as in „groß“, may be valid UTF-8 by chance, but few are."""
    decoder = codecs.getincrementaldecoder(UTF_8)("surrogateescape")
    valid = invalid = 0
    with source.open() as file:
        while raw := file.read(_READ_BYTES):
            if (text := decoder.decode(raw)).isascii():
                continue
            if _SURELY_UTF_8.search(text) or _NOT_WESTERN.search(raw):
                return False
            invalid += (stray := len(_STRAY_BYTE.findall(text)))
            valid += len(text) - len(text.encode("ascii", "ignore")) - stray
    invalid += len(decoder.decode(b"", final=True))
    return invalid >= max(1, valid)
