"""The Python API of HeCoPipe. Only the names in `__all__` are public."""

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

_MODULES = "core.errors schema.status client.job client.cluster client.model client.runs"


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that a command loads only what it needs."""
    for module in _MODULES.split() if name in __all__ else ():
        if found := getattr(import_module(f"hecopipe.{module}"), name, None):
            return found
    raise AttributeError(f"module 'hecopipe.client' has no attribute {name!r}")
