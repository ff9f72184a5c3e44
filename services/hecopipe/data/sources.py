"""Access to the files in a user's data, whose compression is detected by content, not by name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import zstandard

from hecopipe.core.errors import InputError

# The tar header that holds the reason why a folder's file was left out of its archive.
LEFT_OUT = "HECOPIPE.left_out"
HEAD_BYTES = 4096
PARQUET, ZIP, OLD_OFFICE = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"

_NOT_DATA = {
    ZIP: "a document or a zip archive: save it as CSV or text, or unpack it",
    OLD_OFFICE: "an old Office file: save it as CSV or text",
    b"%PDF-": "a PDF: save its text as a plain file",
    b"{\\rtf": "rich text: save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}
_CORRUPTION = EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError
_PACKED_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_ZSTD_FEED_BYTES = 1024  # which can grow 32,000-fold


class _Zstd(io.RawIOBase):
    """Decompresses zstd and detects truncation, which zstandard's own reader does not."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._ready = file, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            is_between = self._frame is None or self._frame.eof
            left = self._frame.unused_data if self._frame and is_between else b""
            if not (packed := left or self._file.read(_ZSTD_FEED_BYTES)):
                if is_between:
                    return 0
                raise EOFError
            if is_between:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


_UNPACKERS: dict[bytes | tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): lambda file: io.BufferedReader(_Zstd(file)),
    b"\xfd7zXZ\0": lzma.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
}


@dataclass(frozen=True)
class Source:
    """Stands for one file, which can be opened, decompressed, any number of times."""

    name: str
    open_stored: Callable[[], IO[bytes]]
    left_out: str = ""
    is_alone: bool = True

    @classmethod
    def of(cls, path: Path, name: str) -> Source:
        return cls(name, lambda: path.open("rb"))

    @property
    def suffix(self) -> str:
        suffixes = reversed(PurePath(self.name.lower()).suffixes)
        return next((each for each in suffixes if each not in _PACKED_SUFFIXES), "")

    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)

    @contextmanager
    def open(self, *, seekable: bool = False) -> Iterator[IO[bytes]]:
        with self.open_stored() as stored:
            unpack = unpacker_for(stored.read(16))
            stored.seek(0)
            try:
                if unpack and seekable:
                    with tempfile.TemporaryFile() as unpacked:
                        shutil.copyfileobj(unpack(stored), unpacked)
                        unpacked.seek(0)
                        yield unpacked
                else:
                    yield unpack(stored) if unpack else stored
            except (*_CORRUPTION, OSError) as error:
                if isinstance(error, OSError) and (error.errno or not unpack):
                    raise
                if "too much memory" in str(error):  # zstd's window, past 128 MiB
                    raise InputError(f"{self.name} was packed with --long: unpack it") from None
                raise InputError(f"{self.name} is damaged, or cut short: copy it again") from None


def unpacker_for(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    return next((unpack for mark, unpack in _UNPACKERS.items() if head.startswith(mark)), None)


def why_no_data(head: bytes) -> str:
    return next((kind for mark, kind in _NOT_DATA.items() if head.startswith(mark)), "")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def sources_in(path: Path, name: str) -> Iterator[Source]:
    """Yield the file itself, or a tar archive's files. Each is valid until the next is taken."""
    whole = Source.of(path, name)
    if whole.head()[257:263] not in (b"ustar\0", b"ustar "):
        yield whole
        return
    with whole.open(seekable=True) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            inner = PurePath(entry.name.encode(errors="replace").decode())
            if not (entry.isdir() or any(map(is_hidden, inner.parts))):
                extract: Any = partial(archive.extractfile, entry)
                left_out = entry.pax_headers.get(LEFT_OUT, "" if entry.isfile() else "it is a link")
                yield Source(f"{name}/{inner}", extract, left_out, is_alone=False)
