"""Waiting until a job has enough idle nodes."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.status import JobState

_POLL_S = 0.1


async def wait_for_nodes(
    job: Job, grace_s: float, idle: Callable[[], list[Member]], wanted: int, at_least: int = 1
) -> list[Member]:
    """Wait until `wanted` nodes are idle, and return all that are.

    A job that has trained, or that chose its own layout, takes `at_least` after `grace_s`.
    """
    give_up_at = math.inf
    while len(found := idle()) < (at_least if time.monotonic() > give_up_at else wanted):
        text = f"waiting for nodes: {len(found)} of {wanted} are here"
        if len(found) >= at_least and (job.has_trained or job.totals.layout):
            give_up_at = min(give_up_at, time.monotonic() + grace_s)
            text += f"; going on without the rest after {grace_s:.0f} s"
        job.enter(JobState.WAITING, text)
        await asyncio.sleep(_POLL_S)
    return found
