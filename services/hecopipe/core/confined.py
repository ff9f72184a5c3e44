"""Child processes with time and memory limits, for work whose cost depends on a user's file.

A chat template is a program, and a workbook can name a cell a billion places away. Neither can be
interrupted inside the process that runs it.
"""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO

OUT_OF_TIME = -signal.SIGPROF  # the exit status of a child that has used up its seconds


def start(module: str, stdin: int | IO[bytes] = subprocess.PIPE) -> subprocess.Popen[bytes]:
    """Run a module in a new interpreter that imports from the same places as this one."""
    return subprocess.Popen(
        [sys.executable, "-m", module],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=sys.prefix,  # -m would import from the user's working folder
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)), "OMP_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent
    )


def limit_memory(size_bytes: int) -> None:
    """Make this process's allocations fail beyond `size_bytes` in all, and turn off core dumps."""
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (size_bytes, size_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def limit_time(seconds: float) -> None:
    """Kill this process after `seconds` more of CPU time, not wall time. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
