"""Keeping in touch with the other members: their addresses, and the newest roster."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import grpc

from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.core.tasks import run_guarded
from hecopipe.membership.device import MEMBERS_OFFSET, PORT_COUNT, Device
from hecopipe.membership.discovery import Discovery, Sighting
from hecopipe.membership.roster import MAX_MEMBERS, Member, Roster
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import open_channel
from hecopipe.storage.stored import pack
from hecopipe.v1 import members_pb2 as pb
from hecopipe.v1 import members_pb2_grpc

log = logging.getLogger(__name__)

WAIT_S, ONLINE_S, POLL_S = 5.0, 12.0, 0.1
_CALL_S, _HEAD_START_S, _PAUSE_S, _MAX_PAUSE_S = 4.0, 1.0, 0.5, 10.0
_MAX_CANDIDATES = 16  # addresses tried for one member


class Peers:
    def __init__(self, device: Device, discovery: Discovery) -> None:
        self._device, self._discovery = device, discovery
        self._heard_at: dict[str, float] = {}  # by fingerprint, as are the next two
        self._hints: dict[str, Address] = {}
        self.rosters: dict[str, Roster] = {}  # the last that each has sent

    def is_online(self, fingerprint: str) -> bool:
        silent_s = time.monotonic() - self._heard_at.get(fingerprint, -math.inf)
        return fingerprint == self._device.fingerprint or silent_s < ONLINE_S

    def on_heard(self, sender: str, address: Address, packed_roster: bytes) -> None:
        """Take a roster only from the member that it names as the leader, and never second-hand."""
        device = self._device
        self._heard_at[sender], self._hints[sender] = time.monotonic(), address
        if packed_roster:
            self.rosters[sender] = roster = Roster.unpacked(packed_roster)
            if roster.leader == sender:
                device.change_roster(lambda own: own.updated(roster))
        # The leader's address is changed only when it fails, since that restarts the node.
        if sender != device.roster.leader or sender not in device.addresses():
            self._remember({sender: address})

    async def run(self) -> NoReturn:
        """Follow the leader. As the leader, look for absent members, and so for a successor."""
        device, pause_s, is_lost = self._device, _PAUSE_S, False
        while True:
            leader = device.roster.leader
            with suppress(_NewLeader):
                if await run_guarded(self._round(leader), self._watch_leader(leader)):
                    pause_s, is_lost = _PAUSE_S, False
                elif not (device.is_leader or is_lost):
                    is_lost = True
                    log.warning(
                        "%s, which runs the scheduler, does not answer or accept this device; "
                        "still looking. If it is gone, run `hecopipe start` on one member",
                        device.roster.name_of(leader),
                    )
                await run_guarded(asyncio.sleep(pause_s), self._watch_leader(leader))
                pause_s = min(1.3 * pause_s, _MAX_PAUSE_S if device.is_leader else _MAX_PAUSE_S / 3)

    async def look_for(self, members: Iterable[Member]) -> set[str]:
        """Call these members wherever they may be, and return the fingerprints of those found."""
        wanted = [each for each in members if each.fingerprint != self._device.fingerprint]
        if not wanted:
            return set()
        searching = asyncio.create_task(self._discovery.search())
        try:
            found = await asyncio.gather(*(self._look_for(each, searching) for each in wanted))
        finally:
            searching.cancel()
        return {each.fingerprint for each, is_found in zip(wanted, found, strict=True) if is_found}

    async def _round(self, leader: str) -> bool:
        """Return whether everyone who was looked for has answered."""
        device, roster = self._device, self._device.roster
        if device.is_leader:
            absent = [each for each in roster.members if not self.is_online(each.fingerprint)]
            return len(await self.look_for(absent)) == len(absent)
        member, address = roster.find(leader), device.addresses().get(leader)
        if member and address and await self._sync(member, address, stays=True):
            return True
        return leader in await self.look_for(roster.members)

    async def _watch_leader(self, leader: str) -> NoReturn:
        while self._device.roster.leader == leader:
            await asyncio.sleep(POLL_S)
        raise _NewLeader

    async def _look_for(self, member: Member, searching: asyncio.Task[list[Sighting]]) -> bool:
        device, key = self._device, member.fingerprint
        known, given = device.addresses().get(key), device.settings.scheduler_hint

        async def at(addresses: Iterable[Address | None]) -> Address | None:
            unique = list(dict.fromkeys(filter(None, addresses)))[:_MAX_CANDIDATES]
            answers = await asyncio.gather(*(self._sync(member, each) for each in unique))
            return next((e for e, is_there in zip(unique, answers, strict=True) if is_there), None)

        hinted = Address.parse(given, insecure=True) if given else None
        first = asyncio.ensure_future(at([known]))
        try:
            await asyncio.wait([first], timeout=_HEAD_START_S)
            if not (first.done() and first.result()):
                seen = (e for e in await asyncio.shield(searching) if e.fingerprint == key)
                others = [self._hints.get(key), hinted, *(a for e in seen for a in e.addresses)]
                other = await at(each for each in others if each != known)
            found = await first or other
        finally:
            first.cancel()
        if found:
            self._remember({key: found})
        return found is not None

    async def _sync(self, member: Member, address: Address, *, stays: bool = False) -> bool:
        """Return whether the member answered. With `stays`, go on until it no longer does."""
        device, has_answered = self._device, False
        if address.port > 65536 - PORT_COUNT:
            return False
        target = replace(
            address, port=address.port + MEMBERS_OFFSET, certs=device.certs_for(member)
        )
        async with open_channel(target) as channel:
            while not has_answered or stays:
                roster = device.roster
                request = pb.SyncRequest(
                    port=device.settings.port,
                    version=str(roster.version),
                    roster=pack(roster) if device.is_leader else b"",
                    revoked=roster.revoked,
                    waits=has_answered,
                )
                try:
                    stub = members_pb2_grpc.MembersStub(channel)
                    response = await stub.Sync(request, timeout=_CALL_S + 2 * WAIT_S * stays)
                    self._on_answer(member, address, response)
                except grpc.RpcError as error:
                    is_final = member.fingerprint == roster.leader
                    if is_final and error.code() == grpc.StatusCode.UNAUTHENTICATED:
                        device.change_roster(lambda own: own.without([device.fingerprint]))
                    break
                except (HecopipeError, OSError) as error:
                    log.warning("cannot take the roster of %s: %s", member.name, describe(error))
                    break
                has_answered = True
                if response.roster and device.roster == roster:  # it follows another leader now
                    return not stays
        return has_answered

    def _on_answer(self, member: Member, address: Address, response: pb.SyncResponse) -> None:
        self.on_heard(member.fingerprint, address, response.roster)
        told = {}
        for key, text in list(response.addresses.items())[:MAX_MEMBERS]:
            with suppress(InputError):
                other = Address.parse(text, insecure=True)
                told[key] = replace(other, host=address.host) if other.is_loopback else other
        leader = self._device.roster.leader
        if leader in told:
            self._hints[leader] = told.pop(leader)
        if member.fingerprint == leader:
            self._remember(told)

    def _remember(self, addresses: dict[str, Address]) -> None:
        with suppress(OSError):  # on a full disk they are looked for again
            self._device.remember(addresses)


class _NewLeader(Exception):
    pass
