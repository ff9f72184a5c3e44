"""Getting back from the nodes what a job needs and the scheduler's disk lacks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from hecopipe.core.errors import PeerError, RetryableError
from hecopipe.link.endpoint import Endpoint
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.mirroring.client import MirrorClient
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.status import AWAITS_UPLOAD, JobState
from hecopipe.storage.files import FileRef, FileStore

_POLL_S = 0.5


class Fetcher:
    def __init__(self, job: Job, store: FileStore, registry: Registry, endpoint: Endpoint) -> None:
        self._job, self._store, self._registry, self._endpoint = job, store, registry, endpoint
        self._failed_at: dict[Member, float] = {}  # since when a node has not answered

    async def fetch_inputs(self) -> None:
        """Wait until all inputs are here, from a node or from the client."""
        job, store, asked = self._job, self._store, set[Member]()

        def missing() -> list[FileRef]:
            return [file for file in job.request.files if not store.find(file)]

        while files := await asyncio.to_thread(missing):
            new = [each for each in self._registry.present() if each not in asked]
            if new := sorted(new, key=lambda each: each in self._failed_at):
                job.enter(JobState.PREPARING, "getting the job's inputs from the nodes")
                if await self._fetch(new[0], files, of_checkpoint=False):
                    asked.add(new[0])
            else:
                job.enter(JobState.WAITING, f"waiting for {files[0].name}: {AWAITS_UPLOAD}")
                await asyncio.sleep(_POLL_S)

    async def fetch_checkpoints(self) -> None:
        """Get a coded job's furthest and best checkpoints. A pipeline's stay on its nodes."""
        job, catalog = self._job, self._job.catalog
        manifests = catalog.furthest_first()
        if catalog.mirrored and catalog.copied.isdisjoint(catalog.mirrored):
            await self._wait_for_keepers()
        is_found = False
        for each in manifests if job.spec.workers else ():
            if not is_found or each.step == catalog.kept_step:
                if is_whole := await self._fetch_parts(each.step, each.files):
                    catalog.copied.add(each.name)
                is_found |= is_whole

    async def _wait_for_keepers(self) -> None:
        job, registry, give_up_at = self._job, self._registry, None
        while absent := set(job.totals.keepers) - {each.name for each in registry.present()}:
            if give_up_at is None or not registry.present():
                give_up_at = time.monotonic() + registry.grace_s
            if time.monotonic() > give_up_at:
                return
            names = " and ".join(sorted(absent))
            job.enter(JobState.WAITING, f"waiting for {names}, which may have the checkpoint")
            await asyncio.sleep(_POLL_S)

    async def _fetch_parts(self, step: int, files: Sequence[FileRef]) -> bool:
        job, registry, asked = self._job, self._registry, set[Member]()
        while True:
            here = await asyncio.to_thread(job.catalog.checkpoint_store.intact, files)
            if not (missing := [file for file in files if file not in here]):
                return True
            name = missing[0].name.partition("/")[0]
            holders = (m for m in registry.members() if name in m.info.checkpoints)
            if (member := next((each for each in holders if each not in asked), None)) is None:
                return False
            job.enter(JobState.PREPARING, f"getting the checkpoint of step {step} from the nodes")
            if await self._fetch(member, missing, of_checkpoint=True):
                asked.add(member)

    async def _fetch(self, member: Member, files: Sequence[FileRef], of_checkpoint: bool) -> bool:
        """Fetch those of the files that a node has. Return False if it is worth asking again."""
        store = self._job.catalog.checkpoint_store if of_checkpoint else self._store
        try:
            async with MirrorClient(member, self._endpoint, self._registry.id) as node:
                for file in await node.find(files, of_checkpoint=of_checkpoint):
                    with suppress(PeerError, NotFoundError):  # another node may have a good copy
                        await node.fetch(file, store.path(file), of_checkpoint=of_checkpoint)
        except RetryableError:
            since = self._failed_at.setdefault(member, time.monotonic())
            await asyncio.sleep(_POLL_S)
            # In an outage no node could answer.
            return time.monotonic() > max(since, self._registry.cut_off_at) + self._registry.grace_s
        self._failed_at.pop(member, None)
        return True
