"""`hecopipe scheduler` and `hecopipe node`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from hecopipe.cli.logs import LogFormat
from hecopipe.cli.options import (
    CertsFolder,
    Device,
    Insecure,
    Role,
    SchedulerAddress,
    service_option,
)
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Address, Trust
from hecopipe.schema.status import DEFAULT_GRACE_S

Listen = Annotated[
    str, service_option("listen", "Where to listen; port 0 takes a free one.", metavar="HOST:PORT")
]
State = Annotated[
    Path | None,
    service_option(
        "state", "Where to keep files.", metavar="DIR", show_default="~/.local/state/hecopipe"
    ),
]
ModelDirs = Annotated[
    list[Path] | None,
    service_option(
        "model-dir",
        "A model folder on this machine, used instead of a transfer where it matches. Repeatable.",
        metavar="DIR",
        exists=True,
        file_okay=False,
    ),
]
HealthListen = Annotated[
    str | None,
    service_option(
        "health-listen",
        "A further port for health checks alone, in plaintext.",
        metavar="HOST:PORT",
    ),
]
Logs = Annotated[LogFormat, service_option("log-format", "Of what goes to standard error.")]
ExitWithParent = Annotated[bool, typer.Option("--exit-with-parent", hidden=True)]
# NAME=HOST:PORT, to reach a peer through the emulator of a local run.
Routes = Annotated[list[str] | None, typer.Option("--route", hidden=True)]


def scheduler(
    listen: Listen = DEFAULT_SCHEDULER,
    state: State = None,
    grace_seconds: Annotated[
        float,
        service_option(
            "grace-seconds",
            "How long a silent or stuck node is waited for.",
            metavar="S",
            min=3,
            max=86_400,
        ),
    ] = DEFAULT_GRACE_S,
    metrics_listen: Annotated[
        str | None,
        service_option("metrics-listen", "Serve Prometheus metrics, by HTTP.", metavar="HOST:PORT"),
    ] = None,
    model_dir: ModelDirs = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
    health_listen: HealthListen = None,
    log_format: Logs = LogFormat.text,
    route: Routes = None,
    exit_with_parent: ExitWithParent = False,
) -> None:
    """Run the scheduler, which plans and drives jobs. One per cluster."""
    from hecopipe.cli.serve import serve
    from hecopipe.scheduler.server.service import Scheduler, SchedulerSettings

    trust = Trust.of(certs, insecure=insecure)
    settings = SchedulerSettings(
        listen=trust.parse(listen),
        state=_state_folder(state, "scheduler"),
        model_dirs=tuple(model_dir or ()),
        trust=trust,
        routes=_routes(route, trust),
        health_listen=trust.parse(health_listen) if health_listen else None,
        metrics_listen=trust.parse(metrics_listen) if metrics_listen else None,
        grace_s=grace_seconds,
    )
    serve(
        lambda: Scheduler(settings), settings.state, log_format, exit_with_parent=exit_with_parent
    )


def node(
    scheduler: SchedulerAddress = DEFAULT_SCHEDULER,
    listen: Listen = "127.0.0.1:0",
    advertise: Annotated[
        str | None,
        service_option(
            "advertise",
            "Where the others reach this node.",
            metavar="HOST:PORT",
            show_default="--listen, with this machine's address for 0.0.0.0",
        ),
    ] = None,
    name: Annotated[
        str | None,
        service_option(
            "name", "--split goes by the order of the names.", show_default="HOSTNAME-PORT"
        ),
    ] = None,
    role: Annotated[
        Role | None, service_option("role", "Serve only as this.", show_default="both")
    ] = None,
    device: Annotated[Device, service_option("device", "What to compute on.")] = Device.auto,
    threads: Annotated[
        int | None,
        service_option("threads", "Threads to compute with.", min=1, show_default="all cores"),
    ] = None,
    memory: Annotated[
        str | None,
        service_option(
            "memory",
            "What a job may take here, beyond the idle process: such as 4GB.",
            metavar="SIZE",
            show_default="what is free",
        ),
    ] = None,
    state: State = None,
    model_dir: ModelDirs = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
    health_listen: HealthListen = None,
    log_format: Logs = LogFormat.text,
    route: Routes = None,
    exit_with_parent: ExitWithParent = False,
) -> None:
    """Run a node, which is a stage or a worker as each job needs. One per device."""
    from hecopipe.cli.serve import serve
    from hecopipe.node.host import NodeSettings
    from hecopipe.node.node import Node

    trust = Trust.of(certs, insecure=insecure)
    settings = NodeSettings(
        scheduler=trust.parse(scheduler),
        listen=trust.parse(listen),
        advertise=trust.parse(advertise) if advertise else None,
        state=_state_folder(state, "node"),
        name=name,
        role=role.value if role else "",
        device=device.value,
        threads=threads,
        budget_bytes=_bytes(memory) if memory else 0,
        model_dirs=tuple(model_dir or ()),
        trust=trust,
        routes=_routes(route, trust),
        health_listen=trust.parse(health_listen) if health_listen else None,
    )
    serve(lambda: Node(settings), settings.state, log_format, exit_with_parent=exit_with_parent)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ") if match else 0
    if not (match and 1000 <= (count := int(float(match[1]) * unit)) < 2**62):
        raise InputError(f"--memory {text!r} is not a size: write 4GB, 512MB or 3.5GiB")
    return count


def _routes(given: list[str] | None, trust: Trust) -> dict[str, Address]:
    pairs = (each.partition("=") for each in given or ())
    return {name: trust.parse(address) for name, _, address in pairs}


def _state_folder(given: Path | None, service: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    folder = given or home / "hecopipe" / service
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use --state {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to --state {folder}")
    return folder
