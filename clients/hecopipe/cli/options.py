"""Options that several commands share, and reading options from a file."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hecopipe.errors import InputError
from hecopipe.rpc.address import Trust

if TYPE_CHECKING:
    from hecopipe.client.scheduler import SchedulerClient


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


def connect(scheduler: str, certs: Path | None, insecure: bool) -> SchedulerClient:
    from hecopipe.client.scheduler import SchedulerClient

    return SchedulerClient(Trust.of(certs, insecure=insecure).parse(scheduler))


# A flag also overrides the settings that it contradicts, of a file or of the run that is resumed.
_DISPLACES = {
    "steps": ("epochs",),
    "epochs": ("steps",),
    "full": ("lora_rank", "lora_dropout"),
    "lora_rank": ("full",),
    "stages": ("split", "workers", "stragglers", "scheme", "copies"),
    "split": ("stages", "workers", "stragglers", "scheme", "copies"),
    "workers": ("stages", "split"),
    "scheme": ("copies",),
    "codec": ("activation_bits", "gradient_bits", "tolerance"),
}


def merge_config(flags: Mapping[str, Any], path: Path | None) -> dict[str, Any]:
    """The file's options, under the flags that were given."""
    from hecopipe.client.toml import read_toml

    given = {name: value for name, value in flags.items() if value is not None}
    options = read_toml(path) if path else {}
    for name in options.keys() - flags.keys():
        raise InputError(f"{path}: there is no option {name!r}; see `hecopipe train --help`")
    return overlay(options, given)


def overlay(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(earlier)
    for name, value in given.items():
        if options.get(name) != value and value not in ("adaptive", "is-gc"):
            for displaced in _DISPLACES.get(name, ()):
                options.pop(displaced, None)
    return options | dict(given)
