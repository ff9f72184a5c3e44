"""The options of `hecopipe start` and `hecopipe join`, which a device keeps."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address
from hecopipe.schema.status import check_node_name

if TYPE_CHECKING:
    from hecopipe.membership.device import Device

# These are kept, so that the next start needs no flags.
_KEPT = "device", "threads", "memory", "model_dir", "grace_seconds", "log_format"

Name = Annotated[
    str | None,
    env_option("name", "Name this device, when it first pairs.", "NAME", "its host name"),
]
Listen = Annotated[
    str | None,
    env_option(
        "listen",
        "Listen at this address, on its port and the next three.",
        "HOST:PORT",
        "0.0.0.0:7470, or free ports",
    ),
]
Compute = Annotated[
    Literal["auto", "cpu", "cuda", "mps"] | None,
    env_option("device", "Compute on this device.", "auto|cpu|cuda|mps", "auto"),
]
Grace = Annotated[
    float | None,
    env_option("grace-seconds", "Wait S seconds for a silent node.", "S", "45", min=3, max=86_400),
]
LogFormat = Annotated[
    Literal["text", "json"] | None,
    env_option("log-format", "Log to standard error in this format.", "text|json", "text"),
]


def check_options(flags: Mapping[str, Any]) -> None:
    if flags["name"]:
        check_node_name(flags["name"])
    if flags["listen"]:
        listen_address(flags["listen"])
    if flags["memory"]:
        shared.parse_size(flags["memory"], "--memory")


def keep_options(device: Device, flags: Mapping[str, Any]) -> None:
    settings, options = device.settings, dict(device.settings.options)
    for name, value in shared.select(flags, _KEPT).items():
        values = [Path(each).absolute() for each in value] if name == "model_dir" else [value]
        options |= {name.replace("_", "-"): list(map(str, values))} if values else {}
    settings = replace(settings, options=options)
    if flags["listen"]:
        address = listen_address(flags["listen"])
        settings = replace(settings, host=address.host, port=address.port, is_port_given=True)
    if settings != device.settings:
        device.save(settings)


def listen_address(text: str) -> Address:
    address = Address.parse(text, insecure=True)
    try:
        host = str(ipaddress.IPv4Address(address.host.replace("localhost", "127.0.0.1")))
    except ValueError:
        raise InputError(f"--listen {text}: give an IPv4 address, as 0.0.0.0:7470") from None
    return _with_room(replace(address, host=host), "--listen")


def scheduler_address(text: str | None) -> Address | None:
    from hecopipe.membership.device import DEFAULT_PORT

    if not text:
        return None
    whole = text if ":" in text else f"{text}:{DEFAULT_PORT}"
    return _with_room(Address.parse(whole, insecure=True), "--scheduler")


def _with_room(address: Address, flag: str) -> Address:
    from hecopipe.membership.device import PORT_COUNT

    if address.port > 65536 - PORT_COUNT:
        raise InputError(f"{flag} {address}: a device needs the next three ports too")
    return address


def device_name(given: str | None) -> str:
    return (
        given
        or re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0]).lstrip("-")
        or "device"
    )
