"""The `hecopipe dashboard` command."""

from __future__ import annotations

import secrets
import signal
from contextlib import closing, suppress
from typing import Annotated

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option, option
from hecopipe.dashboard import DEFAULT_PORT
from hecopipe.rpc.address import Trust


def dashboard(
    scheduler: shared.SchedulerAddress = None,
    listen: Annotated[
        str, env_option("listen", "Serve the page at this address, in plain HTTP.", "HOST:PORT")
    ] = f"127.0.0.1:{DEFAULT_PORT}",
    allow_host: Annotated[
        list[str] | None,
        env_option("allow-host", "Also answer to this public DNS name. Repeatable.", "NAME"),
    ] = None,
    model: Annotated[
        str | None, option("Add a chat box that asks this finished run and its base.", "RUN")
    ] = None,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Serve a live page about a cluster. For a local run, use `train --dashboard`."""
    from hecopipe.client.cluster import Cluster
    from hecopipe.client.locating import find_scheduler
    from hecopipe.dashboard.chat import Comparison
    from hecopipe.dashboard.server import Dashboard

    trust = Trust.of(certs, insecure=insecure)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    there, here = find_scheduler(scheduler, certs, insecure, state), trust.parse(listen)
    chat = Comparison(model, Cluster(there)) if model else None
    # A tuned model repeats its data, so not everyone on the network may ask it.
    secret = secrets.token_urlsafe(12) if chat and not here.is_loopback else ""
    page = Dashboard(there, here, allow_host or (), secret, chat)
    with suppress(KeyboardInterrupt), closing(page):
        print(f"listening on {page.url}", flush=True)
        while True:
            signal.pause()
