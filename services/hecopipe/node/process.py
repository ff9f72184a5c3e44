"""Settings of the operating system and the C library that suit a process that trains."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_COMPUTE_NICENESS = 5


def tune_allocator(*, frugal: bool) -> None:
    """Make glibc return large freed blocks to the system at once if `frugal`, or else keep them.

    Returning them costs page faults in every pass; keeping them doubles what activations take."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 128 << 10 if frugal else 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 4 << 20 if frugal else 256 << 20)
        mallopt(_M_TOP_PAD, 1 << 20 if frugal else 64 << 20)


def lower_thread_priority() -> None:
    """Lower the calling thread's priority, so that on few cores packets do not wait for it."""
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        thread = threading.get_native_id()
        with suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _COMPUTE_NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)
