"""A service's folder of checkpoints. Every method blocks on the disk."""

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
        """Return the names of the checkpoints whose manifest is in this store."""
        return [name for name in self.names() if (self._folder / name / _MANIFEST).exists()]

    def has(self, files: Iterable[FileRef]) -> bool:
        """Return whether all the files exist, without verifying their content."""
        return all(self.path(file).exists() for file in files)

    def intact(self, files: Iterable[FileRef]) -> list[FileRef]:
        """Return the files that match their checksum. Delete damaged ones, to be copied again."""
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
                log.warning("%s; that checkpoint is ignored", error)

    def discard(self, names: Iterable[str]) -> None:
        for folder in map(self.folder, names):
            with suppress(OSError):  # first, so that a half-deleted checkpoint is not committed
                (folder / _MANIFEST).unlink()
            shutil.rmtree(folder, ignore_errors=True)
