"""Checkpoints of a coded job, whose state is all on the scheduler."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from hecopipe.checkpoint.manifest import Part
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.keeping.origin import find_origin
from hecopipe.scheduler.workload import Workload
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.training.coded.master import Master


class MasterKeeper:
    def __init__(self, job: Job, master: Master, compute: ComputeThread) -> None:
        self._job, self._master, self._compute = job, master, compute
        self._name, self._step = "", 0
        self._writing: asyncio.Future[tuple[Part, ...]] | None = None

    async def restore(self, workload: Workload) -> None:
        from hecopipe.training.snapshot import read_parts

        if manifest := (await find_origin(self._job, workload, [])).manifest:
            tensors = read_parts(self._job.catalog.vault, manifest.files)
            await self._compute.call(lambda: self._master.restore(tensors))

    async def on_step(self) -> None:
        """A checkpoint counts once a later step has shown its weights to be sound."""
        if self._writing and self._writing.done():
            await self._commit()
        if not self._writing and self._job.cadence.is_save_due(self._job.status.step):
            await self._begin()

    async def save_now(self) -> None:
        await self._commit()
        if self._job.cadence.checkpoint_step < self._job.status.step:
            await self._begin()
            await self._commit()

    async def close(self) -> None:
        if self._writing:
            await asyncio.gather(self._writing, return_exceptions=True)
        self._job.catalog.in_use.clear()

    async def _begin(self) -> None:
        job = self._job
        self._step = job.status.step
        self._name = job.catalog.begin(self._step)
        snapshot = await self._compute.call(partial(self._master.snapshot, self._name))

        def write() -> tuple[Part, ...]:
            started = time.monotonic()
            parts = snapshot.write(job.catalog.vault)
            job.cadence.write_s = time.monotonic() - started
            return parts

        self._writing = asyncio.ensure_future(asyncio.to_thread(write))

    async def _commit(self) -> None:
        if self._writing:
            parts = await asyncio.shield(self._writing)
            self._writing = None
            await self._job.commit_checkpoint(self._name, self._step, parts)
