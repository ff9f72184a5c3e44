"""The `hecopipe start` and `hecopipe join` commands."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from hecopipe.cli import options as shared
from hecopipe.cli import services
from hecopipe.cli.options import argument, env_option, flag
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import printable
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.rpc.address import Address
from hecopipe.schema.status import check_node_name

if TYPE_CHECKING:
    from hecopipe.agent.agent import Agent
    from hecopipe.membership.codes import JoinCode
    from hecopipe.membership.device import Device

log = logging.getLogger(__name__)

_START_CODE_DEVICES = 16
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


def start(
    context: typer.Context,
    take_over: Annotated[
        bool, flag("take-over", "Move the scheduler here, even if its device still answers.")
    ] = False,
    state: shared.DeviceState = None,
    name: Name = None,
    listen: Listen = None,
    device: Compute = None,
    threads: services.Threads = None,
    memory: services.Memory = None,
    model_dir: services.ModelDirs = None,
    grace_seconds: Grace = None,
    log_format: LogFormat = None,
) -> None:
    """Start a cluster on this device, and print a code for the others to join with.

    It runs a scheduler, a node and the dashboard. On a member whose scheduler is gone, it takes
    the cluster and its jobs over.
    """
    from hecopipe.membership.device import Device, lock_device
    from hecopipe.membership.takeover import lead_unless_led

    _check_options(context.params)
    folder = services.state_folder(state, "")
    is_running, own = not lock_device(folder), Device.find(folder)
    if own is None or own.is_revoked:
        if is_running:
            raise HecopipeError(_running(folder))
        own = Device.found_cluster(folder, _name(name))
        _say("this is a new cluster. To be part of one that exists, use `hecopipe join` instead")
    if not is_running:
        _keep_options(own, context.params)
    was_leader = own.is_leader
    with interruptible("nothing is changed"):
        if not was_leader:
            _say(f"looking for {own.roster.name_of(own.roster.leader)}, which ran the scheduler")
        asyncio.run(lead_unless_led(own, insists=take_over))
    if not own.is_leader:
        leader = own.roster.name_of(own.roster.leader)
        _say(f"{leader} runs the scheduler, so this device runs only a node; see --take-over")
    elif not was_leader:
        _say("this device takes the cluster over")
    if is_running:
        _print_code(own)
    else:
        _run(own, prints_code=True)


def join(
    context: typer.Context,
    code: Annotated[
        str | None,
        argument("Pair with the cluster of this code.", "CODE", "none, once the device has paired"),
    ] = None,
    scheduler: Annotated[
        str | None,
        env_option("scheduler", "Look for the first device here.", "HOST[:PORT]", "found by mDNS"),
    ] = None,
    state: shared.DeviceState = None,
    name: Name = None,
    listen: Listen = None,
    device: Compute = None,
    threads: services.Threads = None,
    memory: services.Memory = None,
    model_dir: services.ModelDirs = None,
    grace_seconds: Grace = None,
    log_format: LogFormat = None,
) -> None:
    """Find a cluster, pair with it, and run a node.

    Without a code, a paired device goes on in its cluster, with the scheduler if it had that.
    """
    from hecopipe.membership.codes import JoinCode
    from hecopipe.membership.device import Device, lock_device

    _check_options(context.params)
    given, where = JoinCode.parse(code) if code else None, _scheduler_address(scheduler)
    if not lock_device(folder := services.state_folder(state, "")):
        raise HecopipeError(_running(folder))
    own = Device.find(folder)
    # A container's command keeps the code that it first joined with.
    if given and not (own and own.settings.code_label == given.label):
        with interruptible("nothing is changed"):
            _pair(folder, given, _name(name), listen, where, own)
    own = Device.of_member(folder)
    if where:
        own.save(replace(own.settings, scheduler_hint=str(where)))
    _keep_options(own, context.params)
    _run(own, prints_code=False)


def _pair(
    folder: Path,
    code: JoinCode,
    name: str,
    listen: str | None,
    where: Address | None,
    earlier: Device | None,
) -> None:
    from hecopipe.membership.device import Device, Identity, Settings
    from hecopipe.membership.joining import Search
    from hecopipe.membership.roster import Member

    identity = Identity.new()
    settings = replace(earlier.settings, identity=identity) if earlier else Settings("", identity)
    host = _listen_address(listen).host if listen else settings.host
    _say(f"pairing with {where}" if where else "looking for the cluster")

    async def pair() -> Device:
        roster, address = await Search(code, Member(name, identity.certificate), host, where).pair()
        own = replace(settings, cluster=roster.cluster, code_label=code.label, scheduler_hint="")
        (device := Device.create(folder, own, roster)).remember({roster.leader: address})
        return device

    device = asyncio.run(pair())
    _say(f"joined the cluster of {device.roster.name_of(device.roster.leader)}, as {device.name}")


def _run(device: Device, *, prints_code: bool) -> NoReturn:
    from hecopipe.agent.agent import Agent
    from hecopipe.cli.service_process import serve

    async def on_ready(agent: Agent) -> None:
        if prints_code:
            try:
                await asyncio.to_thread(_print_code, device)
            except HecopipeError as error:
                log.warning("there is no join code: %s", error)
            if device.is_leader:
                host, port = agent.discovery.own_hosts(), device.settings.port
                places = " or ".join(f"{each}:{port}" for each in host)
                _say(f"If the network blocks multicast, add --scheduler with {places}")

    log_format = device.settings.options.get("log-format", ["text"])[0]
    serve(lambda: Agent(device, on_ready), device.folder, log_format, exit_with_parent=False)


def _print_code(device: Device) -> None:
    from hecopipe.client.members import invite
    from hecopipe.membership.codes import DEFAULT_MINUTES

    print(
        f"Join code: {(code := invite(device, _START_CODE_DEVICES, DEFAULT_MINUTES))}", flush=True
    )
    _say(
        f"Within {DEFAULT_MINUTES:.0f} minutes, run this on each other device: hecopipe join {code}"
    )


def _check_options(flags: Mapping[str, Any]) -> None:
    if flags["name"]:
        check_node_name(flags["name"])
    if flags["listen"]:
        _listen_address(flags["listen"])
    if flags["memory"]:
        shared.parse_size(flags["memory"], "--memory")


def _keep_options(device: Device, flags: Mapping[str, Any]) -> None:
    settings, options = device.settings, dict(device.settings.options)
    for name, value in shared.select(flags, _KEPT).items():
        values = [Path(each).absolute() for each in value] if name == "model_dir" else [value]
        options |= {name.replace("_", "-"): list(map(str, values))} if values else {}
    settings = replace(settings, options=options)
    if flags["listen"]:
        address = _listen_address(flags["listen"])
        settings = replace(settings, host=address.host, port=address.port, is_port_given=True)
    if settings != device.settings:
        device.save(settings)


def _listen_address(text: str) -> Address:
    address = Address.parse(text, insecure=True)
    try:
        host = str(ipaddress.IPv4Address(address.host.replace("localhost", "127.0.0.1")))
    except ValueError:
        raise InputError(f"--listen {text}: give an IPv4 address, as 0.0.0.0:7470") from None
    return _with_room(replace(address, host=host), "--listen")


def _scheduler_address(text: str | None) -> Address | None:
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


def _name(given: str | None) -> str:
    return (
        given
        or re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0]).lstrip("-")
        or "device"
    )


def _running(folder: Path) -> str:
    return f"HeCoPipe is running already with --state {folder}: stop that, or give another --state"


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
