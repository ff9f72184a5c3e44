"""Options that several commands share, and reading options from a file."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe.core.errors import InputError


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Role(str, Enum):
    stage = "stage"
    worker = "worker"


def service_option(name: str, explanation: str, **settings: Any) -> Any:
    """An option that is also an environment variable."""
    variable = "HECOPIPE_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=explanation, **settings)


def unset_option(explanation: str, metavar: str, default: str | None = None) -> Any:
    """It is None unless it is given, so that --config can fill it in."""
    return typer.Option(help=explanation, metavar=metavar, show_default=default or False)


def flag(name: str, explanation: str) -> Any:
    return typer.Option(f"--{name}", help=explanation)


Insecure = Annotated[
    bool, service_option("insecure", "Allow plaintext connections beyond this machine.")
]
CertsFolder = Annotated[
    Path | None,
    service_option("certs", "Use mutual TLS, with a folder from `hecopipe certs`.", metavar="DIR"),
]
SchedulerAddress = Annotated[
    str, service_option("scheduler", "The scheduler's address.", metavar="HOST:PORT")
]


def merge_config(flags: Mapping[str, Any], path: Path | None) -> dict[str, Any]:
    """The file's options, under the flags that were given."""
    from hecopipe.client.options import overlay
    from hecopipe.client.toml import read_toml

    given = {name: value for name, value in flags.items() if value is not None}
    options = read_toml(path) if path else {}
    for name in options.keys() - flags.keys():
        raise InputError(f"{path}: there is no option {name!r}; see `hecopipe train --help`")
    return overlay(options, given)
