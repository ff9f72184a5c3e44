"""HeCoPipe from a program: see docs/api.md. Only the names here are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hecopipe.client.cluster import Cluster, connect, local
    from hecopipe.client.job import Job
    from hecopipe.client.model import Model, Stage, Token
    from hecopipe.client.runs import train
    from hecopipe.core.errors import HecopipeError, InputError
    from hecopipe.schema.status import JobState

__all__ = [
    "Cluster", "HecopipeError", "InputError", "Job", "JobState", "Model", "Stage", "Token",
    "connect", "local", "train",
]  # fmt: skip

_HOMES = "errors", "status", "client.job", "client.model", "client.cluster", "client.runs"


def __getattr__(name: str) -> object:
    """On first use, so that a command imports only what it needs."""
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"hecopipe.{home}"), name, None):
            return found
    raise AttributeError(f"module 'hecopipe.client' has no attribute {name!r}")
