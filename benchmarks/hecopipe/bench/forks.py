"""Processes forked from one that has the libraries, which would take each seconds to import."""

from __future__ import annotations

import multiprocessing
from multiprocessing.context import ForkServerContext

_preloads: list[str] = []


def fork_context(*modules: str) -> ForkServerContext:
    """Call it on import: a process has one fork server, which reads the list when it starts."""
    _preloads.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloads)
    return context
