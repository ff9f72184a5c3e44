"""The `hecopipe certs` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from hecopipe.cli.options import argument, flag
from hecopipe.cli.terminal import printable


def certs(
    folder: Annotated[Path, argument("Write the certificates to this folder.", "DIR")],
    if_missing: Annotated[
        bool, flag("if-missing", "If the folder already has certificates, only check them.")
    ] = False,
) -> None:
    """Create a cluster's certificates. Copy the folder to each device, and pass it as --certs."""
    from hecopipe.rpc.certs import has_certs, read_certs, write_certs

    if if_missing and has_certs(folder):
        read_certs(folder)
    else:
        write_certs(folder)
    print(f"certificates in {printable(str(folder))}; whoever has a copy is part of the cluster")
