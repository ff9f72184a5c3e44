"""Waiting out an outage: saying what a job waits for, and for how long it may."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection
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
        # An earlier process chose the devices, so they may have just left another scheduler.
        self._first_lease_s = LEASE_S if job.totals.devices else 0.0
        job.has_majority = lambda: self._is_majority(self._heard(self._first_lease_s))

    async def run(self) -> NoReturn:
        """Keep silent nodes from counting as lost while there is nothing to go on with instead."""
        job, registry = self._job, self._registry
        active_at = connected_at = time.monotonic()
        steps = job.totals.steps_run
        try:
            while True:
                await asyncio.sleep(_POLL_S)
                now, present = time.monotonic(), [each.name for each in registry.present()]
                if registry.own_node and job.has_trained and not job.totals.devices:
                    job.totals.devices = list(dict.fromkeys([registry.own_node, *present]))
                if is_cut_off := not (present and self._is_majority(present)):
                    registry.cut_off_at = now
                else:
                    connected_at = now
                self._show(self._cause() if now - connected_at > _NOTABLE_S else "")
                is_waiting = is_cut_off or job.status.state is JobState.WAITING
                if not is_waiting or steps != job.totals.steps_run:
                    active_at, steps = now, job.totals.steps_run
                if (limit_s := job.spec.wait_seconds) and now - active_at > limit_s:
                    what = f"waiting for {cause}" if (cause := self._cause()) else job.status.detail
                    raise HecopipeError(f"gave up after {duration(limit_s)} of {what}")
        finally:
            job.has_majority = lambda: True
            self._show("")

    def _show(self, cause: str) -> None:
        if cause != (earlier := self._job.status.waits_for):
            self._job.update(waits_for=cause)
            if cause and not earlier:
                self._job.note(f"waiting for {cause}")

    def _cause(self) -> str:
        """Return what the job waits for, unless its `detail` says that."""
        job = self._job
        if not self._is_majority(heard := self._heard()):
            absent = ", ".join(name for name in job.totals.devices if name not in heard)
            return (
                f"most of the job's devices, since another scheduler may have taken over {absent}. "
                "To go on without them, `hecopipe stop` and then `train --resume`"
            )
        if not (self._registry.present() or job.status.state is JobState.WAITING):
            names = ", ".join(sorted(job.status.nodes))
            return f"the network or the nodes{f' {names}' * bool(names)}: none can be heard"
        return ""

    def _heard(self, known_for_s: float = 0.0) -> list[str]:
        since, members = time.monotonic() - known_for_s, self._registry.members()
        return [m.name for m in members if m.silent_s < LEASE_S and m.known_since <= since]

    def _is_majority(self, names: Collection[str]) -> bool:
        """A tie goes to the side with the first device. Of two devices, either may go on."""
        devices, own = self._job.totals.devices, self._registry.own_node
        side = [name for name in devices if name in names or name == own]
        return len(devices) <= 2 or 2 * len(side) + (side[:1] == devices[:1]) > len(devices)
