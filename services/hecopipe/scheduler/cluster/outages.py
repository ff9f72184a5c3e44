"""Waiting out an outage: saying what a job waits for, and for how long it may."""

from __future__ import annotations

import asyncio
import time
from typing import NoReturn

from hecopipe.core.errors import HecopipeError
from hecopipe.scheduler.cluster.registry import Registry
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.status import JobState, duration

_POLL_S = 0.25
_NOTABLE_S = 6.0
# A device counts towards a majority for this long after a heartbeat, and not for this long after
# its first. So it never counts for two schedulers at once.
LEASE_S = 10.0


class OutageWatch:
    def __init__(self, job: Job, registry: Registry) -> None:
        self._job, self._registry = job, registry
        job.has_majority = self._has_majority

    async def run(self) -> NoReturn:
        """Keep silent nodes from counting as lost while there is nothing to go on with instead."""
        job, registry = self._job, self._registry
        active_at = connected_at = time.monotonic()
        steps, is_noted = job.totals.steps_run, False
        try:
            while True:
                await asyncio.sleep(_POLL_S)
                now, present = time.monotonic(), [each.name for each in registry.present()]
                if registry.own_node and job.has_trained and not job.totals.devices:
                    job.totals.devices = list(dict.fromkeys([registry.own_node, *present]))
                if cause := self._cause():
                    registry.cut_off_at = now
                else:
                    connected_at, is_noted = now, False
                is_waiting = bool(cause) or job.status.state is JobState.WAITING
                if not is_waiting or steps != job.totals.steps_run:
                    active_at, steps = now, job.totals.steps_run
                is_notable = now - connected_at > _NOTABLE_S
                if (shown := cause if is_notable else "") != job.status.waits_for:
                    job.update(waits_for=shown)
                if is_notable and not is_noted and job.status.state is not JobState.WAITING:
                    job.note(f"waiting for {cause}")
                    is_noted = True
                if (limit_s := job.spec.wait_seconds) is not None and now - active_at > limit_s:
                    what = f"waiting for {cause}" if cause else job.status.detail
                    raise HecopipeError(f"gave up after {duration(limit_s)} of {what}")
        finally:
            job.has_majority = lambda: True
            job.update(waits_for="")

    def _cause(self) -> str:
        if not self._has_majority():
            absent = ", ".join(name for name in self._job.totals.devices if not self._counts(name))
            return (
                f"most of the job's devices, since another scheduler may have taken over {absent}. "
                "To go on without them, `hecopipe stop` and then `train --resume`"
            )
        if not self._registry.present():
            names = ", ".join(self._job.status.nodes)
            return f"the network or the nodes{f' {names}' * bool(names)}: none can be heard"
        return ""

    def _has_majority(self) -> bool:
        """A tie goes to the side with the first device. Of two devices, either may go on."""
        devices = self._job.totals.devices
        heard = list(filter(self._counts, devices))
        votes = 2 * len(heard) + (heard[:1] == devices[:1])
        return len(devices) <= 2 or votes > len(devices)

    def _counts(self, name: str) -> bool:
        registry = self._registry
        member = next((each for each in registry.members() if each.name == name), None)
        if name == registry.own_node or member is None:
            return name == registry.own_node
        return member.silent_s < LEASE_S < time.monotonic() - member.known_since
