"""Finding the cluster that a join code belongs to, and pairing with it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from hecopipe.core.errors import HecopipeError, InputError, PeerError
from hecopipe.core.tasks import run_guarded
from hecopipe.membership.codes import MAX_WRONG_GUESSES, JoinCode, Verdict
from hecopipe.membership.device import PAIRING_OFFSET
from hecopipe.membership.discovery import Discovery
from hecopipe.membership.pairing import TIMEOUT_S, Applicant, NotPaired, Wire
from hecopipe.membership.roster import Member, Roster
from hecopipe.rpc.address import Address

SEARCH_S, _SEARCH_AMONG_OTHERS_S, _CONNECT_S = 30.0, 10.0, 4.0
_NEW_CODE = "`hecopipe invite` on a member makes a new one"
_REFUSALS = {
    Verdict.UNKNOWN: f"no cluster here knows that code: check it. {_NEW_CODE}",
    Verdict.EXPIRED: f"that code has expired: {_NEW_CODE}",
    Verdict.USED: f"that code has been used: {_NEW_CODE}",
    Verdict.ENDED: f"that code was ended, by wrong guesses or a revocation: {_NEW_CODE}",
    Verdict.WRONG: "that code is wrong, or another device answered in the cluster's place",
}


class Search:
    def __init__(self, code: JoinCode, own: Member, host: str, given: Address | None) -> None:
        """It asks the device at `given`, or else all that mDNS finds on the network of `host`."""
        self._applicant, self._given, self._discovery = Applicant(code, own), given, Discovery(host)
        self._refusals: dict[tuple[Address, ...], NotPaired] = {}
        self._paired: tuple[Roster, Address] | None = None

    async def pair(self) -> tuple[Roster, Address]:
        """Return the cluster's roster, and the address of its scheduler."""
        if self._given:
            return await self._ask_all()
        return await run_guarded(self._ask_all(), self._discovery.run())

    async def _ask_all(self) -> tuple[Roster, Address]:
        started, refusals = time.monotonic(), self._refusals
        while True:
            if self._given:
                devices: list[tuple[Address, ...]] = [(self._given,)]
            else:
                devices = [each.addresses for each in await self._discovery.search()]
            asking = [asyncio.create_task(self._ask(e)) for e in devices if e not in refusals]
            for done in asyncio.as_completed(asking):
                await done
                if self._paired:
                    for task in asking:
                        task.cancel()
                    return self._paired
            worst = max(refusals.values(), key=lambda each: each.verdict, default=None)
            waited_s = time.monotonic() - started
            is_known = worst and (self._given or worst.verdict is not Verdict.UNKNOWN)
            if worst and (is_known or waited_s > _SEARCH_AMONG_OTHERS_S):
                raise InputError(_REFUSALS.get(worst.verdict) or f"the cluster refuses: {worst}")
            if self._applicant.proofs >= MAX_WRONG_GUESSES:
                raise HecopipeError("the pairing keeps being broken off: try again")
            if waited_s > SEARCH_S:
                raise InputError(self._nothing_found())
            await asyncio.sleep(0.5 if self._given else 0)

    async def _ask(self, addresses: Sequence[Address]) -> None:
        """Ask one device, at the first of its addresses that answers."""
        for address in addresses:
            with suppress(OSError, PeerError, asyncio.TimeoutError):
                opening = asyncio.open_connection(address.host, address.port + PAIRING_OFFSET)
                with closing(Wire(*await asyncio.wait_for(opening, _CONNECT_S))) as wire:
                    try:
                        roster = await asyncio.wait_for(self._applicant.pair(wire), TIMEOUT_S)
                        self._paired = roster, address
                    except NotPaired as refusal:
                        self._refusals[tuple(addresses)] = refusal
                    return

    def _nothing_found(self) -> str:
        if given := self._given:
            port = given.port + PAIRING_OFFSET
            return (
                f"no cluster answers at {given}: is `hecopipe start` running, and port {port} open?"
            )
        return (
            "no cluster was found on this network: is `hecopipe start` running? If the network "
            "blocks multicast, add --scheduler with that device's address"
        )
