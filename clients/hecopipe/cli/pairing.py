"""The `hecopipe start` and `hecopipe join` commands."""

from __future__ import annotations

import asyncio
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from hecopipe.cli import options as shared
from hecopipe.cli import services
from hecopipe.cli.device_options import (
    Compute,
    Grace,
    Listen,
    LogFormat,
    Name,
    check_options,
    device_name,
    keep_options,
    listen_address,
    scheduler_address,
)
from hecopipe.cli.members import print_new_code
from hecopipe.cli.options import argument, env_option, flag
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import printable
from hecopipe.core.errors import HecopipeError
from hecopipe.rpc.address import Address

if TYPE_CHECKING:
    from hecopipe.agent.agent import Agent
    from hecopipe.membership.codes import JoinCode
    from hecopipe.membership.device import Device

log = logging.getLogger(__name__)

_START_CODE_DEVICES = 16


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

    check_options(context.params)
    folder = services.state_folder(state, "")
    is_running, own = not lock_device(folder), Device.find(folder)
    if own is None or own.is_revoked:
        if is_running:
            raise HecopipeError(_running(folder))
        own = Device.found_cluster(folder, device_name(name))
        _say("this is a new cluster. To be part of one that exists, use `hecopipe join` instead")
    if not is_running:
        keep_options(own, context.params)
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
        print_new_code(own, _START_CODE_DEVICES)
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

    check_options(context.params)
    given, where = JoinCode.parse(code) if code else None, scheduler_address(scheduler)
    if not lock_device(folder := services.state_folder(state, "")):
        raise HecopipeError(_running(folder))
    own = Device.find(folder)
    # A container's command keeps the code that it first joined with.
    if given and not (own and own.settings.code_label == given.label):
        with interruptible("nothing is changed"):
            _pair(folder, given, device_name(name), listen, where, own)
    own = Device.of_member(folder)
    if where:
        own.save(replace(own.settings, scheduler_hint=str(where)))
    keep_options(own, context.params)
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
    host = listen_address(listen).host if listen else settings.host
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
                await asyncio.to_thread(print_new_code, device, _START_CODE_DEVICES)
            except HecopipeError as error:
                log.warning("there is no join code: %s", error)
            if device.is_leader:
                host, port = agent.discovery.own_hosts(), device.settings.port
                places = " or ".join(f"{each}:{port}" for each in host)
                _say(f"If the network blocks multicast, add --scheduler with {places}")

    log_format = device.settings.options.get("log-format", ["text"])[0]
    serve(lambda: Agent(device, on_ready), device.folder, log_format, exit_with_parent=False)


def _running(folder: Path) -> str:
    return f"HeCoPipe is running already with --state {folder}: stop that, or give another --state"


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
