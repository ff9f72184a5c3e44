"""The first checkpoint of a job that goes on from a result. It has no optimizer state."""

from __future__ import annotations

import asyncio

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.request import Start


async def write_start(job: Job, workload: Workload, start: Start) -> Manifest:
    catalog, earlier = job.catalog, start.earlier
    name = catalog.begin(start.step)
    parts = await asyncio.to_thread(workload.write_start, name, catalog.checkpoint_store)
    if earlier and not job.has_trained:
        tokens = await asyncio.to_thread(
            lambda: [*map(workload.tokens_in, range(1, start.step + 1))]
        )
        await job.add_earlier(earlier, tokens[job.totals.steps :])
    return await catalog.commit(name, start.step, job.request, parts)
