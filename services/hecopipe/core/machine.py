"""The machine that a process runs on, which nodes may share."""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil


@cache
def identity() -> str:
    """Return an ID that is equal for processes, in any container, that share the same cores."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    name = boot.read_text() if boot.exists() else os.uname().nodename
    return hashlib.sha256(f"{name}{_own_cores()}".encode()).hexdigest()[:16]


def clock_advice() -> str:
    """Say so if the clock was never set, as on a board with no battery and no internet."""
    if (year := time.gmtime().tm_year) >= 2025:
        return ""
    return f"this device's clock says {year}: the cluster works, but downloads fail until it is set"


def cores() -> int:
    return len(_own_cores())


def free_memory_bytes() -> int:
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(0, limit - own_memory_bytes()))
    return free


def own_memory_bytes() -> int:
    resident: int = psutil.Process().memory_info().rss
    return resident


def trim_heap() -> None:
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def drop_pages(address: int, size: int) -> None:
    """Give back the whole pages of a range of memory, whose content is never read again."""
    start = address + -address % mmap.PAGESIZE
    if (length := (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


@cache
def versions() -> dict[str, str]:
    found = {}
    for package in ("hecopipe", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
