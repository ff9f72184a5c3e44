"""The `hecopipe dashboard` command."""

from __future__ import annotations

import signal
from contextlib import closing, suppress
from typing import Annotated

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Trust


def dashboard(
    scheduler: shared.SchedulerAddress = DEFAULT_SCHEDULER,
    listen: Annotated[
        str, env_option("listen", "Serve the page at this address, in plain HTTP.", "HOST:PORT")
    ] = "127.0.0.1:7480",
    allow_host: Annotated[
        list[str] | None,
        env_option("allow-host", "Also answer to this public DNS name. Repeatable.", "NAME"),
    ] = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Serve a live, read-only page about a cluster. For a local run, use `train --dashboard`."""
    from hecopipe.dashboard.server import Dashboard

    trust = Trust.of(certs, insecure=insecure)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    page = Dashboard(trust.parse(scheduler), trust.parse(listen), allow_host or ())
    with suppress(KeyboardInterrupt), closing(page):
        print(f"listening on {page.url}", flush=True)
        while True:
            signal.pause()
