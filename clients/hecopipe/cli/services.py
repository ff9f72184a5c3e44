"""The `hecopipe scheduler` and `hecopipe node` commands."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Address, Trust
from hecopipe.schema.status import DEFAULT_GRACE_S

Listen = Annotated[
    str, env_option("listen", "Listen at this address; port 0 picks a free one.", "HOST:PORT")
]
State = Annotated[
    Path | None,
    env_option("state", "Keep the service's files here.", "DIR", "in ~/.local/state/hecopipe"),
]
ModelDirs = Annotated[
    list[Path] | None,
    env_option(
        "model-dir",
        "Use this local model folder in place of a transfer, where its files match. Repeatable.",
        "DIR",
        exists=True,
        file_okay=False,
    ),
]
HealthListen = Annotated[
    str | None,
    env_option("health-listen", "Also serve health checks here, in plaintext.", "HOST:PORT"),
]
LogFormat = Annotated[
    Literal["text", "json"],
    env_option("log-format", "Log to standard error in this format.", "text|json"),
]
Threads = Annotated[
    int | None, env_option("threads", "Compute with N threads.", "N", "all cores", min=1)
]
Memory = Annotated[
    str | None,
    env_option(
        "memory",
        "Let a job use this much memory beyond the idle process, such as 4GB.",
        "SIZE",
        "what is free",
    ),
]
# The state of the paired device whose agent has started the service.
OfDevice = Annotated[Path | None, typer.Option("--device-state", hidden=True)]
ExitWithParent = Annotated[bool, typer.Option("--exit-with-parent", hidden=True)]
# NAME=HOST:PORT, to reach a peer through the emulator of a local run.
Routes = Annotated[list[str] | None, typer.Option("--route", hidden=True)]


def scheduler(
    listen: Listen = DEFAULT_SCHEDULER,
    state: State = None,
    grace_seconds: Annotated[
        float,
        env_option(
            "grace-seconds", "Wait S seconds for a silent or stuck node.", "S", min=3, max=86_400
        ),
    ] = DEFAULT_GRACE_S,
    metrics_listen: Annotated[
        str | None,
        env_option("metrics-listen", "Serve Prometheus metrics here, over HTTP.", "HOST:PORT"),
    ] = None,
    model_dir: ModelDirs = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
    health_listen: HealthListen = None,
    log_format: LogFormat = "text",
    route: Routes = None,
    device_state: OfDevice = None,
    exit_with_parent: ExitWithParent = False,
    no_mirror: Annotated[bool, typer.Option("--no-mirror", hidden=True)] = False,
) -> None:
    """Run the scheduler, which plans and drives jobs. An empty one takes over from the nodes."""
    from hecopipe.cli.service_process import serve
    from hecopipe.scheduler.server.service import Scheduler, SchedulerSettings

    trust, own_name = _trust(certs, insecure, device_state)
    settings = SchedulerSettings(
        listen=trust.parse(listen),
        state=state_folder(state, "scheduler"),
        model_dirs=tuple(model_dir or ()),
        trust=trust,
        routes=_routes(route, trust),
        health_listen=trust.parse(health_listen) if health_listen else None,
        metrics_listen=trust.parse(metrics_listen) if metrics_listen else None,
        grace_s=grace_seconds,
        mirrors=not no_mirror,
        own_node=own_name,
    )
    serve(
        lambda: Scheduler(settings), settings.state, log_format, exit_with_parent=exit_with_parent
    )


def node(
    scheduler: Annotated[
        str, env_option("scheduler", "Connect to the scheduler at this address.", "HOST:PORT")
    ] = DEFAULT_SCHEDULER,
    listen: Listen = "127.0.0.1:0",
    advertise: Annotated[
        str | None,
        env_option(
            "advertise",
            "Tell the other services to reach this node at this address.",
            "HOST:PORT",
            "--listen, with this machine's address for 0.0.0.0",
        ),
    ] = None,
    name: Annotated[
        str | None,
        env_option("name", "Name the node; --split orders nodes by name.", "NAME", "HOSTNAME-PORT"),
    ] = None,
    role: Annotated[
        Literal["stage", "worker"] | None,
        env_option("role", "Serve only as a pipeline stage or a worker.", "stage|worker", "both"),
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"],
        env_option("device", "Compute on this device.", "auto|cpu|cuda|mps"),
    ] = "auto",
    gpu: Annotated[
        int, env_option("gpu", "Use this CUDA device, counting round those there are.", "N", min=0)
    ] = 0,
    threads: Threads = None,
    memory: Memory = None,
    state: State = None,
    model_dir: ModelDirs = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
    health_listen: HealthListen = None,
    log_format: LogFormat = "text",
    route: Routes = None,
    device_state: OfDevice = None,
    exit_with_parent: ExitWithParent = False,
) -> None:
    """Run a node, which is a pipeline stage or a worker as each job needs. Start one per device."""
    from hecopipe.cli.service_process import serve
    from hecopipe.node.host import NodeSettings
    from hecopipe.node.node import Node

    trust, own_name = _trust(certs, insecure, device_state)
    settings = NodeSettings(
        scheduler=trust.parse(scheduler),
        listen=trust.parse(listen),
        advertise=trust.parse(advertise) if advertise else None,
        state=state_folder(state, "node"),
        name=own_name or name,
        role=role or "",
        device=device,
        gpu=gpu,
        threads=threads,
        budget_bytes=shared.parse_size(memory, "--memory") if memory else 0,
        model_dirs=tuple(model_dir or ()),
        trust=trust,
        routes=_routes(route, trust),
        health_listen=trust.parse(health_listen) if health_listen else None,
    )
    serve(lambda: Node(settings), settings.state, log_format, exit_with_parent=exit_with_parent)


def _trust(certs: Path | None, insecure: bool, device_state: Path | None) -> tuple[Trust, str]:
    """Return the service's credentials, and on a paired device the device's name."""
    from hecopipe.membership.device import Device

    if device_state is None:
        return Trust.of(certs, insecure=insecure), ""
    device = Device.of_member(device_state)
    return Trust(device.certs), device.name


def _routes(given: list[str] | None, trust: Trust) -> dict[str, Address]:
    pairs = (each.partition("=") for each in given or ())
    return {name: trust.parse(address) for name, _, address in pairs}


def state_folder(given: Path | None, service: str) -> Path:
    from hecopipe.membership.device import default_state

    folder = (given or default_state() / service).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use --state {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to --state {folder}: choose another folder")
    return folder
