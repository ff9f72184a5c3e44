"""Files identified by their SHA-256, which is how data crosses machines, and a store of them."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, TypeVar

from hecopipe.core.errors import HecopipeError, InputError, PeerError, RetryableError
from hecopipe.storage.scratch import hold

T = TypeVar("T")

PIECE_BYTES = 1 << 20
CLEAR_EVERY_S = 3600.0
_KEPT_DAYS, _LOW_DISK_SHARE = 7, 0.1


@dataclass(frozen=True)
class FileRef:
    name: str
    sha256: str
    size: int

    def __post_init__(self) -> None:
        # Both become parts of paths, and may come from a peer.
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise InputError(f"{self.sha256[:70]!r} is not a SHA-256")
        if "\0" in self.name or any(part in ("", ".", "..") for part in self.name.split("/")):
            raise InputError(f"{self.name[:200]!r} is not a relative file name")

    @classmethod
    def of(cls, path: Path, name: str | None = None) -> FileRef:
        digest, size = hashlib.sha256(), 0
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                digest.update(piece)
                size += len(piece)
        # A name that is not valid Unicode could not be sent.
        label = (name or path.name).encode(errors="replace").decode()
        return cls(label, digest.hexdigest(), size)

    def matches(self, path: Path) -> bool:
        try:
            has_size = path.is_file() and path.stat().st_size == self.size
            return has_size and FileRef.of(path).sha256 == self.sha256
        except PermissionError:  # a container's user may be unable to read a lent folder
            return False


@dataclass(frozen=True)
class FilePiece:
    file: FileRef
    offset: int
    data: bytes
    of_checkpoint: bool = False


class PartialFile:
    """A file that arrives in pieces, in any order, and appears at `path` once it is verified."""

    def __init__(self, file: FileRef, path: Path) -> None:
        self.file, self.path = file, path
        path.parent.mkdir(parents=True, exist_ok=True)
        self.received = self._earlier_bytes()
        if file.size - self.received > (free := shutil.disk_usage(path.parent).free):
            raise HecopipeError(
                f"the disk is full at {path.parent}: {file.name} takes {file.size / 1e6:,.1f} MB, "
                f"and {free / 1e6:,.1f} MB are free"
            )
        self._partial = self._partial_path()
        self._handle = open(os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: PTH123, SIM115
        try:
            hold(self._handle.fileno())
        except BlockingIOError:
            self._handle.close()
            raise RetryableError(f"{file.name} is still arriving on another connection") from None
        except OSError:  # a file system without locks
            pass

    def _partial_path(self) -> Path:
        return _partial_path(self.path)

    def _earlier_bytes(self) -> int:
        return 0

    def write(self, offset: int, data: bytes) -> None:
        if offset + len(data) > self.file.size:
            raise PeerError(f"{self.file.name} is longer than the {self.file.size} bytes announced")
        self._handle.seek(offset)
        self._handle.write(data)
        self.received += len(data)

    def finish(self) -> None:
        self._handle.flush()
        os.fsync(self._handle.fileno())
        if not self.file.matches(self._partial):
            raise PeerError(f"{self.file.name} does not match its checksum; did it change?")
        self._partial.replace(self.path)
        _sync(self.path.parent)

    def close(self) -> None:
        """Delete the partial file, unless `finish` has moved it into place."""
        self._partial.unlink(missing_ok=True)
        with suppress(OSError):  # what is still buffered, on a full disk
            self._handle.close()


class ResumableFile(PartialFile):
    """A file that arrives in order. What a broken transfer has brought is kept for the next one."""

    def start_at(self, offset: int) -> None:
        if offset > self.received:
            raise RetryableError(f"only {self.received:,} bytes of {self.file.name} have arrived")
        self._handle.truncate(offset)
        self.received = offset

    def close(self) -> None:
        if not 0 < self.received < self.file.size:
            self._partial.unlink(missing_ok=True)
        with suppress(OSError):
            self._handle.close()

    def _partial_path(self) -> Path:
        return _resumable_path(self.file, self.path)

    def _earlier_bytes(self) -> int:
        return arrived_bytes(self.file, self.path)


def arrived_bytes(file: FileRef, path: Path) -> int:
    """Return how much of a `ResumableFile` earlier transfers have left."""
    with suppress(FileNotFoundError):
        return min(_resumable_path(file, path).stat().st_size, file.size)
    return 0


def _resumable_path(file: FileRef, path: Path) -> Path:
    return path.with_name(f".{file.sha256}.arriving")


class FileStore:
    """Keeps files under their hash, and also finds them by name in read-only lent folders."""

    def __init__(self, folder: Path, lent_folders: tuple[Path, ...] = ()) -> None:
        self._folder = folder.resolve()
        self._lent_folders = tuple(each.resolve() for each in lent_folders)

    def path(self, file: FileRef) -> Path:
        return self._folder / file.sha256

    def find(self, file: FileRef, *more_folders: Path) -> Path | None:
        if self.path(file).is_file():
            with suppress(OSError):
                os.utime(self.path(file))  # marks it as in use
            return self.path(file)
        candidates = (folder / file.name for folder in (*self._lent_folders, *more_folders))
        return next((path for path in candidates if _is_copy(file, path)), None)

    def different_copy(self, files: Sequence[FileRef]) -> str:
        """Return the path of a differing file in a lent folder with the same config.json, or ""."""
        configs = [file for file in files if file.name == "config.json"]
        for folder in self._lent_folders:
            if any(_is_copy(each, folder / each.name) for each in configs):
                for file in (file for file in files if os.path.lexists(folder / file.name)):
                    if not _is_copy(file, folder / file.name):
                        return str(folder / file.name)
        return ""

    def begin(self, file: FileRef) -> PartialFile:
        return PartialFile(file, self.path(file))

    def resume(self, file: FileRef, offset: int) -> PartialFile:
        """Return the file to write to in order, from `offset` on."""
        try:
            partial = ResumableFile(file, self.path(file))
        except RetryableError:
            if offset:
                raise
            return self.begin(file)  # a second sender starts a copy of its own
        with ExitStack() as stack:
            stack.callback(partial.close)
            partial.start_at(offset)
            stack.pop_all()
        return partial

    def clear_unused(self, now: float, wanted: Iterable[FileRef] = ()) -> None:
        """Delete other files that have not been used for a week, or for a day if room is short."""
        kept = {file.sha256 for file in wanted}
        for path in (each for each in self._folder.glob("*") if each.name not in kept):
            with suppress(OSError):
                disk = shutil.disk_usage(path)
                days = 1 if disk.free < _LOW_DISK_SHARE * disk.total else _KEPT_DAYS
                if now - path.stat().st_mtime > days * 86_400:
                    path.unlink()


class Reloaded(Generic[T]):
    """A value that is read again when one of its files changes. If that fails, the last is kept."""

    def __init__(self, paths: Sequence[Path], read: Callable[[], T]) -> None:
        self._paths, self._read = paths, read
        self._last: tuple[object, T] | None = None

    def get(self) -> T:
        stamps: list[object] = []
        with suppress(OSError):
            stamps = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, self._paths)]
        if (last := self._last) is None or last[0] != stamps:
            try:
                last = self._last = stamps, self._read()
            except (InputError, OSError):
                if last is None:
                    raise
        return last[1]


def _is_copy(file: FileRef, path: Path) -> bool:
    """Return whether `path` has the file's content; cached, as hashing a model takes seconds."""
    try:
        found = path.stat()
    except OSError:
        return False
    return _matches_as_of(file, path, (found.st_ino, found.st_size, found.st_ctime_ns))


@lru_cache(maxsize=1024)
def _matches_as_of(file: FileRef, path: Path, _: object) -> bool:
    return file.matches(path)


def link_folder(folder: Path, paths: dict[str, Path]) -> Path:
    """Symlink each path into `folder` under its name, and return the folder."""
    for name, path in paths.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.resolve())
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path` atomically, even across a power cut."""
    partial = _partial_path(path)
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
