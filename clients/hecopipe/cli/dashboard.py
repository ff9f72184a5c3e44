"""`hecopipe dashboard`."""

from __future__ import annotations

import signal
from contextlib import closing, suppress
from typing import Annotated

from hecopipe.cli.options import CertsFolder, Insecure, SchedulerAddress, service_option
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Trust


def dashboard(
    scheduler: SchedulerAddress = DEFAULT_SCHEDULER,
    listen: Annotated[
        str,
        service_option("listen", "Where to serve the page, in plain HTTP.", metavar="HOST:PORT"),
    ] = "127.0.0.1:7480",
    allow_host: Annotated[
        list[str] | None,
        service_option(
            "allow-host", "A public DNS name that the page goes by. Repeatable.", metavar="NAME"
        ),
    ] = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Serve a live, read-only page about a cluster. For a local run: `train --dashboard`."""
    from hecopipe.dashboard.server import Dashboard

    trust = Trust.of(certs, insecure=insecure)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    page = Dashboard(trust.parse(scheduler), trust.parse(listen), allow_host or ())
    with suppress(KeyboardInterrupt), closing(page):
        print(f"listening on {page.url}", flush=True)
        while True:
            signal.pause()
