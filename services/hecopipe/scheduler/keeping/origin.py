"""The checkpoint that a job goes on from, and who has its parts."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from hecopipe.checkpoint.manifest import Manifest, Part
from hecopipe.files import FileRef
from hecopipe.scheduler.job import Job, check_length
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.tasks import all_of
from hecopipe.scheduler.workload import Workload
from hecopipe.status import SCHEDULER


@dataclass(frozen=True)
class Origin:
    """Without a manifest, the model as it was given."""

    manifest: Manifest | None = None
    held: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)  # by node, or SCHEDULER

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0

    @property
    def parts(self) -> Sequence[Part]:
        return self.manifest.parts if self.manifest else ()

    def giver(self, file: FileRef, heir: str, preferred: Sequence[str]) -> str:
        """The heir itself, if it has that part."""
        holders = (heir, SCHEDULER, *preferred, *self.held)
        return next(each for each in holders if file in self.held.get(each, ()))


async def find_origin(job: Job, workload: Workload, nodes: Sequence[StageClient]) -> Origin:
    """The furthest checkpoint whose every part is whole somewhere. The job goes back to it."""
    catalog, origin = job.catalog, Origin()
    copies = await all_of(node.read_manifests(job.status.id) for node in nodes)
    await catalog.adopt(chain.from_iterable(copies))
    for manifest in catalog.furthest_first():
        own = asyncio.to_thread(catalog.vault.intact, manifest.files)
        found = await all_of([own, *(node.find_parts(manifest.files) for node in nodes)])
        if len(found[0]) < len(manifest.parts):
            catalog.copied.discard(manifest.name)
        missing = set(manifest.files).difference(*found)
        if not missing:
            held = dict(zip((SCHEDULER, *(node.name for node in nodes)), found, strict=True))
            origin = Origin(manifest, held)
            break
        layer = min(file.name for file in missing).partition("/")[2]
        job.note(f"the checkpoint of step {manifest.step} is not whole here: it lacks {layer}")
    check_length(workload.steps, origin.step)
    if forgotten := range(job.totals.steps + 1, origin.step + 1):
        await job.add_unrecorded(
            await asyncio.to_thread(lambda: [*map(workload.tokens_in, forgotten)])
        )
    job.go_to(origin.step)
    return origin
