"""Deciding whether this device runs the scheduler, when its user runs `hecopipe start`."""

from __future__ import annotations

import asyncio
import time

from hecopipe.core.tasks import run_guarded
from hecopipe.membership.device import Device
from hecopipe.membership.discovery import Discovery
from hecopipe.membership.peers import Peers
from hecopipe.membership.roster import Roster

_SEARCH_S, _PAUSE_S = 10.0, 0.25


async def lead_unless_led(device: Device, *, insists: bool) -> None:
    """Take over, unless another member runs the scheduler and answers, or the user `insists`."""
    discovery = Discovery(device.settings.host)
    peers = Peers(device, discovery)

    async def is_led() -> bool:
        give_up_at = time.monotonic() + _SEARCH_S
        await asyncio.sleep(_PAUSE_S)  # for mDNS to start
        while True:
            found = await peers.look_for(device.roster.members)
            if device.is_leader or device.roster.leader in found:
                return True
            if time.monotonic() > give_up_at:
                return False
            await asyncio.sleep(_PAUSE_S)

    def taken_over(own: Roster) -> Roster:
        # This device may have missed the last changes, and so have asked a revoked one.
        revoked = {each for other in peers.rosters.values() for each in other.revoked}
        for sender, other in peers.rosters.items():
            own = own if sender in revoked else own.updated(other)
        return own.led_by(device.fingerprint) if own.find(device.fingerprint) else own

    if len(device.roster.members) > 1 or not device.is_leader:
        has_leader = await run_guarded(is_led(), discovery.run())
        if not device.is_leader and (insists or not has_leader):
            device.change_roster(taken_over)
