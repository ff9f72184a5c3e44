"""A running service's scratch folder, and cleaning up after a service that was killed.

Several nodes may share a state folder, so each holds a lock on what it is using.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def create_scratch(state: Path) -> Path:
    """Remove abandoned scratch files, and return a new folder locked by this process."""
    with (state / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or one could remove another's before that holds it
        for path in (*state.glob("scratch-*"), *state.glob("files/.*.partial")):
            with suppress(OSError):
                _remove_unless_held(path)
        folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=state)).resolve()
        hold(os.open(folder, os.O_RDONLY))
    return folder


def hold(descriptor: int) -> None:
    """Lock a file until its descriptor is closed. Raise `OSError` if it is locked already."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_unless_held(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        hold(descriptor)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    finally:
        os.close(descriptor)
