"""Keeping a job's inputs and a recent checkpoint on a device besides the scheduler's."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, RetryableError, describe
from hecopipe.core.tasks import run_guarded
from hecopipe.link.endpoint import Endpoint
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.mirroring.client import MirrorClient
from hecopipe.scheduler.state.cadence import BACKUP_RATE_SHARE
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.status import JobState, duration, size
from hecopipe.storage.files import FileRef, FileStore

log = logging.getLogger(__name__)

_POLL_S, _GONE_S, _BACKOFF_S = 0.25, 5.0, 120.0
_UNMEASURED_MBIT = 10.0
_LINK_EFFICIENCY = 0.5  # of one piece at a time over TCP, against the link's own transport
# The user has the inputs too, so they get a small share of the link, and weights not for long.
_INPUTS_SHARE, _MAX_WEIGHTS_S = 0.1, 3600.0


@dataclass
class _Known:
    """What was found to be safe while these nodes were present."""

    nodes: tuple[Member, ...] = ()
    inputs: set[tuple[str, FileRef]] = field(default_factory=set)  # with their jobs
    checkpoints: set[str] = field(default_factory=set)
    # After a failure: until when, and for how long.
    pauses: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)


class FileMirror:
    def __init__(
        self,
        jobs: Callable[[], list[Job]],
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
    ) -> None:
        self._jobs, self._store, self._registry, self._endpoint = jobs, store, registry, endpoint
        self._known, self._failed_at = _Known(), dict[Member, float]()
        self._noted: set[tuple[str, str]] = set()  # by job and subject

    async def run(self) -> None:
        """Checkpoints have a loop of their own, so that none waits for a model's weights."""
        await run_guarded(self._repeat(self._copy_inputs), self._repeat(self._copy_checkpoints))

    async def _repeat(self, copy: Callable[[Job, _Known], Awaitable[None]]) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            if (nodes := tuple(self._elsewhere())) != self._known.nodes and nodes:
                self._known = _Known(nodes)
            known = self._known
            # The job that runs comes first.
            for job in sorted(self._jobs(), key=lambda each: each.status.state.is_final):
                key = copy.__name__, job.status.id
                retry_at, pause_s = known.pauses.get(key, (0.0, _POLL_S))
                try:
                    if nodes and known is self._known and time.monotonic() > retry_at:
                        await copy(job, known)
                        known.pauses.pop(key, None)
                except (HecopipeError, OSError) as error:
                    if not isinstance(error, RetryableError | FileNotFoundError):
                        log.warning("cannot mirror job %s: %s", job.status.id, describe(error))
                    pause_s = min(2 * pause_s, _BACKOFF_S)  # each try reads the files again
                    known.pauses[key] = time.monotonic() + pause_s, pause_s

    def _elsewhere(self) -> list[Member]:
        """Return the nodes on other machines, or if all share this one, those with other disks."""
        present = (each for each in self._registry.present() if not each.info.is_leaving)
        others = [each for each in present if each.name != self._registry.own_node]
        return [each for each in others if each.info.machine != machine.identity()] or others

    async def _copy_inputs(self, job: Job, known: _Known) -> None:
        # Not while links are measured. After loading, workers have the weights anyway.
        is_quiet = job.has_trained or (job.status.state is JobState.QUEUED and job.status.detail)
        files = [each for each in job.request.files if (job.status.id, each) not in known.inputs]
        if not (files and is_quiet):
            return
        lacking = await self._lacking(job, known, files, of_checkpoint=False)
        weights = [f for f in lacking if f in job.request.model.files and "safetensors" in f.name]
        await self._send(job, known, [f for f in lacking if f not in weights], _INPUTS_SHARE)
        if not job.spec.replica_seconds:
            weights = []
        if self._transfer_s(weights) < _MAX_WEIGHTS_S * _INPUTS_SHARE:
            await self._send(job, known, weights, _INPUTS_SHARE)
        else:
            self._note_once(
                job,
                "weights",
                f"the model's {size(sum(f.size for f in weights))} are too much to mirror: if the "
                "scheduler's disk is lost, `train --resume` uploads them again",
            )
        known.inputs.update((job.status.id, each) for each in files)

    async def _copy_checkpoints(self, job: Job, known: _Known) -> None:
        catalog, is_final = job.catalog, job.status.state.is_final
        whole = [each for each in catalog.furthest_first() if each.name in catalog.copied]
        whole = [each for each in whole if is_final or each.step <= job.status.step]
        # A copy that broke off goes on, or in frequent outages none would ever arrive.
        for each in [each for each in whole if each.name == catalog.being_mirrored]:
            await self._copy_checkpoint(job, known, each)
        # The one that was safe is checked, since a node that had its parts may have gone.
        safe = next((each for each in whole if each.name in catalog.mirrored), None)
        if safe and safe.name not in known.checkpoints:
            await self._copy_checkpoint(job, known, safe)
        self._show_exposure(job, known, safe.step if safe else 0)
        if whole and job.spec.replica_seconds and job.status.state is not JobState.DONE:
            newest = whole[:1] if self._is_due(job, whole[0]) else []
            for each in (*newest, *(each for each in whole if each.step == catalog.kept_step)):
                if each.name not in known.checkpoints:
                    await self._copy_checkpoint(job, known, each)

    def _is_due(self, job: Job, newest: Manifest) -> bool:
        # A pipeline's checkpoints are here only as often as they are due.
        if job.status.state.is_final or not job.spec.workers:
            return True
        job.cadence.expect_mirroring(self._transfer_s(newest.files))
        if cost_s := job.cadence.shortfall_s():
            self._note_once(
                job,
                "shortfall",
                f"the scheduler's disk may cost up to {duration(cost_s)} of work: a checkpoint is "
                f"{size(sum(f.size for f in newest.files))}, and gets a tenth of the link",
            )
        return job.cadence.is_copy_due()

    async def _copy_checkpoint(self, job: Job, known: _Known, manifest: Manifest) -> None:
        catalog, started = job.catalog, time.monotonic()
        catalog.being_mirrored = manifest.name  # until it has arrived, however many tries it takes
        lacking = await self._lacking(job, known, manifest.files, of_checkpoint=True)
        if await asyncio.to_thread(catalog.checkpoint_store.intact, lacking) != lacking:
            catalog.copied.discard(manifest.name)
            return
        busy_s = await self._send(job, known, lacking, BACKUP_RATE_SHARE, of_checkpoint=True)
        catalog.on_mirrored(manifest)
        catalog.being_mirrored = ""
        known.checkpoints.add(manifest.name)
        if lacking:
            job.cadence.on_mirrored(time.monotonic() - started, busy_s)
        job.update()

    def _show_exposure(self, job: Job, known: _Known, step: int) -> None:
        elsewhere, plan = {member.name for member in known.nodes}, job.status.plan
        if plan and elsewhere.issuperset(plan.nodes):
            step = job.cadence.checkpoint_step
        if (step := min(step, job.recorded_step)) != job.cadence.mirror_step:
            job.cadence.mirror_step = step
            job.update()

    async def _lacking(
        self, job: Job, known: _Known, files: Sequence[FileRef], *, of_checkpoint: bool
    ) -> list[FileRef]:
        """Return the files that no node on another device has."""
        lacking = list(files)
        for member in self._keepers_first(job, known):
            if lacking:
                async with self._client(member) as node:
                    finding = node.find(lacking, of_checkpoint=of_checkpoint)
                    with suppress(HecopipeError):
                        if held := await run_guarded(finding, self._until_gone(job, member)):
                            lacking = [file for file in lacking if file not in held]
                            _note_keeper(job, member)
        return lacking

    async def _send(
        self,
        job: Job,
        known: _Known,
        files: Sequence[FileRef],
        time_share: float,
        *,
        of_checkpoint: bool = False,
    ) -> float:
        """Send files to one node, and return for how many seconds they used the link."""
        if not files:
            return 0.0
        now, store = (
            time.monotonic(),
            job.catalog.checkpoint_store if of_checkpoint else self._store,
        )
        self._failed_at = {m: at for m, at in self._failed_at.items() if now < at + _BACKOFF_S}
        able = (each for each in self._keepers_first(job, known) if each not in self._failed_at)
        if (member := next(able, None)) is None:
            raise RetryableError("no node can take a copy now")
        busy_s = 0.0
        _note_keeper(job, member)  # now, so that the next try goes on from what has arrived
        try:
            async with self._client(member) as node:
                for file in files:
                    if (path := await asyncio.to_thread(store.find, file)) is None:
                        raise RetryableError(f"{file.name} is not here")
                    sending = node.send(file, path, time_share, of_checkpoint=of_checkpoint)
                    busy_s += await run_guarded(sending, self._until_gone(job, member))
        except HecopipeError as error:
            if not isinstance(error, RetryableError):
                self._failed_at[member] = time.monotonic()
                self._note_once(
                    job, member.name, f"a copy for the loss of the scheduler's disk failed: {error}"
                )
            raise
        return busy_s

    async def _until_gone(self, job: Job, member: Member) -> NoReturn:
        """Raise when the job is gone, or when the node is and another could take its place."""
        while self._registry.has(member) and job in self._jobs():
            if member.silent_s > _GONE_S and self._elsewhere():
                break
            await asyncio.sleep(_POLL_S)
        raise RetryableError("the copy is no longer wanted")

    def _keepers_first(self, job: Job, known: _Known) -> list[Member]:
        """A pipeline's parts must be where a stage can get them from."""
        keepers, needs_stage = job.totals.keepers, not job.spec.workers
        able = (m for m in known.nodes if not (needs_stage and m.info.role == "worker"))
        return sorted(able, key=lambda member: member.name not in keepers)

    def _transfer_s(self, files: Sequence[FileRef]) -> float:
        """Estimate a transfer. A link that has had little to send has measured too low a rate."""
        rates = (_LINK_EFFICIENCY * link.rate_mbit for link in self._endpoint.stats())
        return sum(file.size for file in files) * 8e-6 / max([_UNMEASURED_MBIT, *rates])

    def _note_once(self, job: Job, subject: str, text: str) -> None:
        if (job.status.id, subject) not in self._noted:
            self._noted.add((job.status.id, subject))
            job.note(text)

    def _client(self, member: Member) -> MirrorClient:
        return MirrorClient(member, self._endpoint, self._registry.id)


def _note_keeper(job: Job, member: Member) -> None:
    if member.name not in job.totals.keepers:
        job.totals.keepers.append(member.name)
        job.update()
