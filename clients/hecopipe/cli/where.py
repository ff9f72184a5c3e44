"""For commands that use a running cluster, or else start one here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from hecopipe.cli.options import service_option, unset_option
from hecopipe.core.errors import InputError

if TYPE_CHECKING:
    from hecopipe.client import Cluster

Scheduler = Annotated[
    str | None, service_option("scheduler", "Use a running cluster.", metavar="HOST:PORT")
]
Stages = Annotated[
    int | None, unset_option("Nodes to split the model over.", "N", "4; on a cluster, all")
]
Device = Annotated[
    str | None, unset_option("What a local run computes on.", "auto|cpu|cuda", "auto")
]
Threads = Annotated[
    int | None, unset_option("Threads per node in a local run.", "N", "an equal share")
]
Scenario = Annotated[
    str | None,
    unset_option(
        "Emulate Wi-Fi in a local run: stable, mobility, loss, mobility-loss, obstruction, "
        "a scenario file or a trace.",
        "NAME|FILE",
    ),
]


def cluster(
    scheduler: str | None,
    certs: Path | None,
    insecure: bool,
    nodes: int | None,
    model: str,
    local_options: Mapping[str, Any],
    say: Callable[[str], None],
) -> Cluster:
    from hecopipe import client
    from hecopipe.client.training import LOCAL_STAGES

    given = {name: value for name, value in local_options.items() if value is not None}
    if not scheduler:
        say(f"starting {nodes or LOCAL_STAGES} nodes here")
        return client.local(nodes or LOCAL_STAGES, model=model, **given)
    for name in given:
        raise InputError(f"--{name} is for a local run, and does not go with --scheduler")
    return client.connect(scheduler, certs=certs, insecure=insecure)
