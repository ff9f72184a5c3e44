"""Which scheduler a command talks to, and with which credentials."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.membership.device import Device
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Address, Trust


def find_scheduler(
    scheduler: str | None,
    certs: Path | None,
    insecure: bool,
    state: Path | None,
    *,
    needs_membership: bool = False,
) -> Address:
    """Use what the user has given. For the rest, a paired device uses its own cluster."""
    if state is None and (named := os.environ.get("HECOPIPE_STATE")):
        state = Path(named)
    if needs_membership:
        if scheduler or certs:
            raise InputError("--cluster needs no --scheduler and no --certs: leave one side out")
        return Device.of_member(state).scheduler()
    if certs or insecure or (device := Device.find(state)) is None:
        return Trust.of(certs, insecure=insecure).parse(scheduler or DEFAULT_SCHEDULER)
    if not scheduler:
        return Device.of_member(state).scheduler()
    # Another scheduler on this machine needs no credentials.
    address = Trust(device.certs).parse(scheduler)
    is_other = address.is_loopback and address.port != device.settings.port
    return replace(address, certs=None) if is_other else address
