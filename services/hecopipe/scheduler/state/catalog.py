"""A job's list of checkpoints. One is committed once its manifest is written, after its parts."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from hecopipe.checkpoint.manifest import Manifest, Name, Part
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.schema.request import JobRequest

# The newest checkpoint or backup may turn out to be damaged.
_KEPT_OF_A_KIND = 2
_KEPT_AHEAD = 4


class CheckpointCatalog:
    def __init__(
        self,
        job_id: str,
        checkpoint_store: CheckpointStore,
        kept_step: int = 0,
        mirrored: list[str] | None = None,
    ) -> None:
        """`mirrored` is changed in place, so that it is stored with the job."""
        self.job_id, self.checkpoint_store = job_id, checkpoint_store
        self._manifests = sorted(checkpoint_store.manifests(job_id), key=lambda each: each.number)
        self.copied = {each.name for each in self._manifests if checkpoint_store.has(each.files)}
        self.in_use: set[str] = set()  # being written or copied
        self.kept_step = kept_step  # its checkpoint is never pruned
        self.mirrored, self.being_mirrored = [] if mirrored is None else mirrored, ""

    @property
    def manifests(self) -> tuple[Manifest, ...]:
        """The checkpoints in the order in which they were committed."""
        return tuple(self._manifests)

    def on_mirrored(self, manifest: Manifest) -> None:
        """Keep this checkpoint, whose parts are all on other devices, in place of older ones."""
        names = {manifest.name, *self.mirrored}
        known = [each for each in self._manifests if each.name in names]
        best = (each for each in known[:-_KEPT_OF_A_KIND] if each.step == self.kept_step)
        self.mirrored[:] = [each.name for each in (*best, *known[-_KEPT_OF_A_KIND:])]

    def furthest_first(self) -> list[Manifest]:
        return sorted(self._manifests, key=lambda each: (each.step, each.number), reverse=True)

    @property
    def furthest_step(self) -> int:
        return max((each.step for each in self._manifests), default=0)

    @property
    def latest_step(self) -> int:
        """Return the step of the checkpoint that was committed last."""
        return self._manifests[-1].step if self._manifests else 0

    def of_step(self, step: int) -> Manifest | None:
        """Return the first checkpoint of a step. One that was made again may have other weights."""
        return next((each for each in self._manifests if each.step == step), None)

    def owns(self, name: str) -> bool:
        return name.startswith(f"{self.job_id}-")

    async def adopt(self, found: Iterable[Manifest], *, only_later: bool = True) -> None:
        """Take on checkpoints that this scheduler's state is too old to have."""
        latest_step = self.latest_step if only_later else -1
        for each in sorted(found, key=lambda each: each.number):
            if self.owns(each.name) and each.step > latest_step and not self.keeps(each.name):
                await self.commit(each.name, each.step, each.request, each.parts)

    def backup_step(self, at_most: int) -> int:
        steps = (each.step for each in self._manifests if each.name in self.copied)
        return max((step for step in steps if step <= at_most), default=0)

    def keeps(self, name: str) -> bool:
        return name in self.in_use or any(each.name == name for each in self._manifests)

    def begin(self, step: int) -> str:
        self.in_use.add(name := Name(self.job_id, step).unique())
        return name

    async def commit(
        self, name: str, step: int, request: JobRequest, parts: Iterable[Part]
    ) -> Manifest:
        number = 1 + max((each.number for each in self._manifests), default=0)
        ordered = tuple(sorted(parts, key=lambda part: part.file.name))
        manifest = Manifest(name, number, step, request, ordered)
        await asyncio.to_thread(self.checkpoint_store.write_manifest, manifest)
        self._manifests.append(manifest)
        self.in_use.discard(name)
        if self.checkpoint_store.has(manifest.files):
            self.copied.add(name)
        return manifest

    async def prune(self, step: int) -> None:
        """Delete old checkpoints. Keep some beyond `step`, which an absent node may complete."""
        copied = [each for each in self._manifests if each.name in self.copied]
        ahead = [each for each in self.furthest_first() if each.step > step][:_KEPT_AHEAD]
        kept = *self._manifests[-_KEPT_OF_A_KIND:], *copied[-_KEPT_OF_A_KIND:], *ahead
        kept += tuple(each for each in self._manifests if each.step == self.kept_step > 0)
        known = {each.name for each in self._manifests}
        names = {each.name for each in kept} | self.in_use | {*self.mirrored, self.being_mirrored}
        self._manifests = [each for each in self._manifests if each.name in names]
        self.copied &= names
        unused = (name for name in self._on_disk() if name not in names)
        # Parts without a manifest here may belong to one that a node has.
        old = [n for n in unused if n in known or ((p := Name.parse(n)) and p.step <= step)]
        await asyncio.to_thread(self.checkpoint_store.discard, old)

    async def clear(self) -> None:
        self._manifests, self.in_use, self.copied = [], set(), set()
        await asyncio.to_thread(self.checkpoint_store.discard, self._on_disk())

    def _on_disk(self) -> list[str]:
        return list(filter(self.owns, self.checkpoint_store.names()))
