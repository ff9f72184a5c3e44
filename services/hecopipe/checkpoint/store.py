"""A service's folder of checkpoints. All of this blocks."""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hecopipe.checkpoint.manifest import FORMAT_VERSION, Manifest, Name
from hecopipe.core.errors import InputError, PeerError
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.stored import NewerFormatError, read_versioned, write_versioned

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
_MANIFEST = "checkpoint.json"


class CheckpointStore(FileStore):
    def __init__(self, state: Path) -> None:
        super().__init__(state / FOLDER)

    def folder(self, name: str) -> Path:
        if Name.parse(name) is None:
            raise PeerError(f"{name[:100]!r} is not the name of a checkpoint")
        return self._folder / name

    def path(self, file: FileRef) -> Path:
        checkpoint, _, name = file.name.partition("/")
        if not re.fullmatch(r"[a-z0-9-]{1,40}\.safetensors", name):
            raise PeerError(f"{file.name[:100]!r} is not a part of a checkpoint")
        return self.folder(checkpoint) / name

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*") if Name.parse(path.name))

    def committed(self) -> list[str]:
        """Return the names of those that have their manifest here."""
        return [name for name in self.names() if (self._folder / name / _MANIFEST).exists()]

    def has(self, files: Iterable[FileRef]) -> bool:
        """Without reading them."""
        return all(self.path(file).exists() for file in files)

    def intact(self, files: Iterable[FileRef]) -> list[FileRef]:
        """A damaged one is deleted, so that a whole copy can take its place."""
        found = []
        for file in files:
            with suppress(FileNotFoundError):
                if file.matches(self.path(file)):
                    found.append(file)
                else:
                    self.path(file).unlink()
                    log.warning("%s did not match its checksum, and is deleted", file.name)
        return found

    def write_manifest(self, manifest: Manifest) -> None:
        self.folder(manifest.name).mkdir(parents=True, exist_ok=True)
        write_versioned(self.folder(manifest.name) / _MANIFEST, FORMAT_VERSION, manifest)

    def manifests(self, job: str) -> Iterator[Manifest]:
        for path in self._folder.glob(f"{job}-*/{_MANIFEST}"):
            try:
                yield read_versioned(path, FORMAT_VERSION, Manifest)
            except NewerFormatError:
                raise
            except InputError as error:
                log.warning("%s; that checkpoint does not count", error)

    def discard(self, names: Iterable[str]) -> None:
        for folder in map(self.folder, names):
            with suppress(OSError):  # first, so that half a deletion is no checkpoint
                (folder / _MANIFEST).unlink()
            shutil.rmtree(folder, ignore_errors=True)
