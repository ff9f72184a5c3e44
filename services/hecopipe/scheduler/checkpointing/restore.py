"""Choosing the checkpoint that a job resumes from, and finding who has its parts."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from hecopipe.checkpoint.manifest import Manifest, Part
from hecopipe.core.tasks import gather_or_cancel
from hecopipe.scheduler.checkpointing.start import write_start
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.state.job import Job, check_length
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef


@dataclass(frozen=True)
class RestorePoint:
    """A checkpoint to resume from. Without a manifest, the job starts from the base model."""

    manifest: Manifest | None = None
    held: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)  # by node, or SCHEDULER

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0

    @property
    def parts(self) -> Sequence[Part]:
        return self.manifest.parts if self.manifest else ()

    def source_of(self, file: FileRef, target: str, preferred: Sequence[str]) -> str:
        """Return who should send a part to `target`, which is itself if it has the part."""
        holders = (target, SCHEDULER, *preferred, *self.held)
        return next(each for each in holders if file in self.held.get(each, ()))


async def find_restore_point(
    job: Job, workload: Workload, nodes: Sequence[StageClient]
) -> RestorePoint:
    """Find the furthest checkpoint whose parts are all intact somewhere, and set the job to it."""
    catalog, point = job.catalog, RestorePoint()
    copies = await gather_or_cancel(node.read_manifests(job.status.id) for node in nodes)
    await catalog.adopt(chain.from_iterable(copies))
    for manifest in catalog.furthest_first():
        own = asyncio.to_thread(catalog.checkpoint_store.intact, manifest.files)
        found = await gather_or_cancel([own, *(node.find_parts(manifest.files) for node in nodes)])
        if len(found[0]) < len(manifest.parts):
            catalog.copied.discard(manifest.name)
        missing = set(manifest.files).difference(*found)
        if not missing:
            held = dict(zip((SCHEDULER, *(node.name for node in nodes)), found, strict=True))
            point = RestorePoint(manifest, held)
            break
        layer = min(file.name for file in missing).partition("/")[2]
        job.note(f"the checkpoint of step {manifest.step} is not whole here: it lacks {layer}")
    if not point.manifest and (start := job.request.start):
        manifest = await write_start(job, workload, start)
        point = RestorePoint(manifest, {SCHEDULER: manifest.files})
    check_length(workload.steps, point.step)
    if forgotten := range(job.totals.steps + 1, point.step + 1):
        await job.add_unrecorded(
            await asyncio.to_thread(lambda: [*map(workload.tokens_in, forgotten)])
        )
    job.restore_step(point.step)
    return point
