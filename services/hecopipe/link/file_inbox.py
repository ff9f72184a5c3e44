"""Reassembly of files from the pieces that arrive over links."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hecopipe.core.errors import PeerError
from hecopipe.storage.files import FilePiece, FileRef, FileStore, PartialFile

_MAX_UNFINISHED = 256


class FileInbox:
    def __init__(self, store: FileStore, on_error: Callable[[BaseException], None]) -> None:
        self._store, self._on_error = store, on_error
        self._arrived: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._disk = ThreadPoolExecutor(1, "disk")
        self._partials: dict[str, PartialFile] = {}  # used only on the disk thread

    def accept(self, piece: FilePiece, release: Callable[[], None]) -> None:
        def written(future: asyncio.Future[bool]) -> None:
            release()
            if error := future.exception():
                self._on_error(error)
            elif future.result() and not piece.of_checkpoint:  # `settle` waits for those
                self._arrived[piece.file.sha256].set()

        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._disk, self._write, piece).add_done_callback(written)

    async def wait(self, file: FileRef) -> Path:
        await self._arrived[file.sha256].wait()
        return self._store.path(file)

    async def settle(self) -> None:
        """Wait until all delivered pieces are on disk, and delete the files that are incomplete."""
        await asyncio.get_running_loop().run_in_executor(self._disk, self._drop_partials)

    def close(self) -> None:
        self._disk.submit(self._drop_partials)
        self._disk.shutdown(wait=False)

    def _write(self, piece: FilePiece) -> bool:
        """Write a piece, and return whether its file is now complete."""
        key = piece.file.sha256
        if self._store.path(piece.file).exists():
            return True
        if key not in self._partials:
            if len(self._partials) >= _MAX_UNFINISHED:
                raise PeerError(f"over {_MAX_UNFINISHED} files are arriving at once")
            self._partials[key] = self._store.begin(piece.file)
        partial = self._partials[key]
        partial.write(piece.offset, piece.data)
        if partial.received < piece.file.size:
            return False
        partial.finish()
        self._partials.pop(key).close()
        return True

    def _drop_partials(self) -> None:
        while self._partials:
            self._partials.popitem()[1].close()
