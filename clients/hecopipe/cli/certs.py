"""`hecopipe certs`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hecopipe.cli.terminal import printable


def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where they go.")],
    if_missing: Annotated[
        bool, typer.Option("--if-missing", help="Only check those that are there already.")
    ] = False,
) -> None:
    """Make a cluster's certificates. Copy the folder to each device, and give it as --certs."""
    from hecopipe.rpc.certs import has_certs, read_certs, write_certs

    if if_missing and has_certs(folder):
        read_certs(folder)
    else:
        write_certs(folder)
    print(f"certificates in {printable(str(folder))}; whoever has a copy is part of the cluster")
