"""The `hecopipe members`, `invite`, `revoke` and `install` commands."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Annotated

from hecopipe.cli import options as shared
from hecopipe.cli.options import argument, flag, option
from hecopipe.cli.terminal import printable, table
from hecopipe.core.errors import RetryableError
from hecopipe.membership.codes import DEFAULT_MINUTES, MAX_MINUTES

if TYPE_CHECKING:
    from hecopipe.membership.device import Device


def members(as_json: shared.Json = False, state: shared.DeviceState = None) -> None:
    """List the devices of this device's cluster."""
    from hecopipe.client.members import list_members
    from hecopipe.membership.device import Device
    from hecopipe.membership.service import statuses

    device, is_current = Device.of_member(state), True
    try:
        found = list_members(device)
    except RetryableError as error:
        print(printable(f"{error}. This is the last list that it gave"), file=sys.stderr)
        found, is_current = statuses(device, lambda _: False), False
    listed = [
        {
            "name": each.name,
            "runs_scheduler": each.runs_scheduler,
            "state": ("online" if each.is_online else "offline") if is_current else "unknown",
            "address": str(device.scheduler()) if each.runs_scheduler else each.address,
            "fingerprint": each.fingerprint,
            "is_this_device": each.fingerprint == device.fingerprint,
        }
        for each in found
    ]
    rows = [
        (
            f"{each['name']}{' (this device)' if each['is_this_device'] else ''}",
            "scheduler, node" if each["runs_scheduler"] else "node",
            *(str(each[key]) for key in ("state", "address")),
            str(each["fingerprint"])[:16],
        )
        for each in listed
    ]
    text = table(("MEMBER", "RUNS", "STATE", "ADDRESS", "FINGERPRINT"), rows)
    print(json.dumps(listed, indent=2) if as_json else text)


def invite(
    devices: Annotated[int, option("Let N devices join with the code.", "N", min=1, max=63)] = 1,
    minutes: Annotated[
        float, option("Let the code expire after M minutes.", "M", min=0.01, max=MAX_MINUTES)
    ] = DEFAULT_MINUTES,
    state: shared.DeviceState = None,
) -> None:
    """Print a new code, with which another device can join."""
    from hecopipe.membership.device import Device

    print_new_code(Device.of_member(state), devices, minutes)


def print_new_code(device: Device, devices: int, minutes: float = DEFAULT_MINUTES) -> None:
    from hecopipe.client import members

    print(f"Join code: {(code := members.invite(device, devices, minutes))}", flush=True)
    where = "the new device" if devices == 1 else f"up to {devices} other devices"
    print(f"Within {minutes:g} minutes, run this on {where}: hecopipe join {code}", file=sys.stderr)


def revoke(
    name: Annotated[str, argument("Revoke the member of this name.", "NAME")],
    state: shared.DeviceState = None,
) -> None:
    """Put a device out of the cluster at once. This also ends all join codes."""
    from hecopipe.client import members
    from hecopipe.membership.device import Device

    members.revoke(Device.of_member(state), name)
    print(printable(f"{name} is revoked. It keeps the data that it was sent"))


def install(
    remove: Annotated[bool, flag("remove", "Stop the service, and remove it.")] = False,
    only_print: Annotated[bool, flag("print", "Only print the unit.")] = False,
    state: shared.DeviceState = None,
) -> None:
    """Install a systemd service, which runs this paired device from now on and after each boot."""
    from hecopipe.agent import systemd
    from hecopipe.membership.device import Device

    if remove:
        print(printable(f"removed {systemd.remove()}"))
    elif only_print:
        print(systemd.unit_text(Device.of_member(state).state), end="")
    else:
        print(printable(f"installed {systemd.install(Device.of_member(state).state)}"))
        print(
            "If `start` or `join` still runs in a terminal, end it: the service then takes its "
            f"place. Its log is in `{systemd.log_command()}`",
            file=sys.stderr,
        )
