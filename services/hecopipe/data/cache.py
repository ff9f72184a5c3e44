"""A cache of tokenized files, so that each is tokenized once."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from hecopipe.data.corpus import COUNTS, Counts
from hecopipe.storage.files import sync_folder
from hecopipe.storage.stored import to_json

_VERSION = 3  # of the files, and of the rules that data is read by
_MAX_ENTRIES = 4


def cached_corpus(cache: Path, key: object, write: Callable[[Path], Counts]) -> Path:
    """Return the folder for `key`, calling `write` on a miss, and evict the least recently used.
    `key` must hold all that the tokens depend on."""
    folder = cache / hashlib.sha256(repr((_VERSION, key)).encode()).hexdigest()[:32]
    if not (folder / COUNTS).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            (folder / "partial").write_text(to_json(write(folder)))
            sync_folder(folder)
            (folder / "partial").rename(folder / COUNTS)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    os.utime(folder)
    others = sorted(set(cache.iterdir()) - {folder}, key=os.path.getmtime, reverse=True)
    for old in others[_MAX_ENTRIES - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    return folder
