"""The nodes that have registered, and whether they are still alive."""

from __future__ import annotations

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NoReturn

from hecopipe.core.errors import InputError, LimitError, RetryableError
from hecopipe.pipeline.messages import Failure
from hecopipe.rpc.address import Address, Trust
from hecopipe.schema.status import PLAN_COUNT_BITS, NodeInfo, NodeStatus, check_node_name, duration

log = logging.getLogger(__name__)

SILENT_AFTER_S = 3.0
MAX_NODES = 1024
_LATE_AFTER_S = 1.5
_FORGET_AFTER_S = 600.0
_POLL_S = 0.25
# An operation is stuck after the grace period, if that is also this many times the longest so far.
# Before the first step nothing says how long one takes, and it gets this many grace periods.
_STUCK_TIMES = 10
_MAX_CHORE_S = 1800.0


class NodeLostError(RetryableError):
    """A node has stopped, has restarted, or has been silent or stuck for too long."""


class NodeSilentError(NodeLostError):
    """A node is out of reach. However often that happens, it fails no job."""


@dataclass(eq=False)
class Member:
    """One process of a registered node. A node that restarts becomes a new member."""

    info: NodeInfo
    address: Address
    heard_at: float
    joined_at: float
    known_since: float  # when a node of this name first registered
    plan_id: int = 0
    patience_s: float = 0.0  # its plan's own grace period, which counts if it is the longer
    is_stuck: bool = False
    has_refused: bool = False  # has refused a connection since its last heartbeat
    dialled_at: float = 0.0  # to see whether it does

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def state(self) -> str:
        if self.has_refused or self.silent_s > SILENT_AFTER_S:
            return "silent"
        if self.is_stuck:
            return "stuck"
        return "busy" if self.plan_id else "idle"


class Registry:
    """Tracks heartbeats. A node is lost if it refuses a connection, or is silent for `grace_s`."""

    def __init__(self, trust: Trust, grace_s: float, own_node: str = "") -> None:
        """`own_node` names the node that shares the scheduler's disk, on a paired device."""
        self._trust, self.grace_s, self.own_node = trust, grace_s, own_node
        self.id = secrets.randbits(28) + 1  # by which nodes tell this process from its successors
        self.cut_off_at = -math.inf  # silence counts only from then on
        self._members: dict[str, Member] = {}
        self._plan_ids = count(self.id << PLAN_COUNT_BITS)

    def new_plan_id(self) -> int:
        return next(self._plan_ids)

    async def on_heartbeat(self, info: NodeInfo) -> Member:
        address = self._trust.parse(info.address)
        member = self._members.get(check_node_name(info.name))
        if member is None or (member.info.incarnation, member.address) != (
            info.incarnation,
            address,
        ):
            member = await self._admit(info, address, member)
        member.info, member.heard_at = info, time.monotonic()
        allowed_s = max(self.grace_s, _STUCK_TIMES * (info.longest_s or self.grace_s))
        member.is_stuck = info.busy_s > allowed_s or info.chore_s > _MAX_CHORE_S
        member.has_refused = False
        return member

    def status(self) -> tuple[NodeStatus, ...]:
        return tuple(map(self._status_of, self._by_name()))

    def members(self) -> list[Member]:
        return list(self._members.values())

    def remove(self, name: str) -> None:
        self._members.pop(name, None)

    def has(self, member: Member) -> bool:
        return self._members.get(member.name) is member

    def present(self) -> list[Member]:
        return [member for member in self._by_name() if member.state != "silent"]

    def idle(self, role: str = "") -> list[Member]:
        """Return the idle nodes that can take this `role`, or any role, sorted by name."""
        fit = (m for m in self._by_name() if not role or m.info.role in ("", role))
        return [member for member in fit if member.state == "idle" and not member.info.is_leaving]

    async def watch(self, members: Sequence[Member], note: Callable[[str], None]) -> NoReturn:
        """Note when these nodes go silent or come back, and raise when one is lost or fails."""
        silent: set[str] = set()
        while True:
            await _poll_delay()
            for error in filter(None, await asyncio.gather(*map(self._loss_of, members))):
                raise error
            for info in (m.info for m in members if m.info.failure and m.info.epoch == m.plan_id):
                raise Failure(info.failure, info.failure_is_setback).error(info.name)
            now = {m.name for m in members if m.silent_s > 2 * SILENT_AFTER_S}
            grace_s = {member.name: self._grace_s(member) for member in members}
            for name in sorted(now - silent):
                sequel = f"; after {grace_s[name]:.0f} s it counts as lost"
                is_cut_off = time.monotonic() - self.cut_off_at < SILENT_AFTER_S
                note(f"node {name} is silent{sequel * (not is_cut_off)}")
            for name in sorted(silent - now):
                note(f"node {name} is back")
            silent = now

    async def find_lost(self, members: Sequence[Member]) -> list[NodeLostError]:
        """Wait until each node has sent a new heartbeat or is lost, and return the losses."""
        since = time.monotonic()

        async def call(member: Member) -> NodeLostError | None:
            while not (error := await self._loss_of(member)) and member.heard_at < since:
                await _poll_delay()
            return error

        return list(filter(None, await asyncio.gather(*map(call, members))))

    def _grace_s(self, member: Member) -> float:
        return max(self.grace_s, member.patience_s if member.plan_id else 0.0)

    def _is_silent_too_long(self, member: Member) -> bool:
        return min(member.silent_s, time.monotonic() - self.cut_off_at) > self._grace_s(member)

    def _status_of(self, member: Member) -> NodeStatus:
        if member.info.is_leaving and member.state == "silent":
            return NodeStatus(replace(member.info, links=()), "stopped", member.silent_s)
        if member.has_refused or self._is_silent_too_long(member):
            return NodeStatus(replace(member.info, links=()), "lost", member.silent_s)
        return NodeStatus(member.info, member.state, member.silent_s)

    async def _admit(self, info: NodeInfo, address: Address, known: Member | None) -> Member:
        is_other = known and known.info.incarnation != info.incarnation and known.address != address
        if known and is_other and await _is_alive(known):
            raise InputError(f"a live node at {known.address} is named {info.name}: use --name")
        since_cut_off_s = (now := time.monotonic()) - self.cut_off_at
        self._members = {
            name: member
            for name, member in self._members.items()
            if member.plan_id
            or min(member.silent_s, since_cut_off_s) < _FORGET_AFTER_S + self.grace_s
        }
        if known is None and len(self._members) >= MAX_NODES:
            raise LimitError(f"the scheduler has {MAX_NODES} nodes already")
        log.info("node %s joined from %s (%s)", info.name, address, info.device)
        self._members[info.name] = Member(
            info, address, now, now, known.known_since if known else now
        )
        return self._members[info.name]

    async def _loss_of(self, member: Member) -> NodeLostError | None:
        if time.monotonic() - max(member.heard_at, member.dialled_at) > _LATE_AFTER_S:
            member.dialled_at = time.monotonic()
            member.has_refused |= await _refuses(member.address)
        if (latest := self._members.get(member.name)) is not member:
            has_moved = latest and latest.info.incarnation == member.info.incarnation
            cause = "has a new address" if has_moved else "has restarted"
            cause = cause if latest else "is no longer a member"
        elif member.has_refused:
            cause = "has stopped"
        elif self._is_silent_too_long(member):
            cause = f"has been silent for {self._grace_s(member):.0f} s"
            return NodeSilentError(f"node {member.name} {cause}", member.name)
        elif member.is_stuck:
            stuck_s = max(member.info.busy_s, member.info.chore_s)
            cause = f"has been stuck in one operation for {duration(stuck_s)}"
        else:
            return None
        return NodeLostError(f"node {member.name} {cause}", member.name)

    def _by_name(self) -> list[Member]:
        def natural(name: str) -> str:
            return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)

        return [self._members[name] for name in sorted(self._members, key=natural)]


async def _poll_delay() -> None:
    started = time.monotonic()
    await asyncio.sleep(_POLL_S)
    if time.monotonic() - started > SILENT_AFTER_S:  # the silence was this process's own
        await asyncio.sleep(SILENT_AFTER_S)


async def _is_alive(member: Member) -> bool:
    """Wait to see if another heartbeat comes, since a removed container refuses no connection."""
    heard_at = member.heard_at
    if member.state == "silent" or await _refuses(member.address):
        return False
    while member.heard_at == heard_at and member.state != "silent":
        await asyncio.sleep(_POLL_S / 4)
    return member.heard_at > heard_at


async def _refuses(address: Address) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), 1)
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
