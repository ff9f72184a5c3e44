"""Fork processes from a server that has already imported the libraries, which saves seconds."""

from __future__ import annotations

import multiprocessing
from multiprocessing.context import ForkServerContext

_preloads: list[str] = []


def fork_context(*modules: str) -> ForkServerContext:
    """Return a multiprocessing context whose fork server also preloads `modules`.

    Call this at import time: a process has one fork server, which reads the list when it starts.
    """
    _preloads.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloads)
    return context
