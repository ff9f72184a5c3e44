"""Checkpoints of one plan: each stage saves its parts, and now and then sends them here."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hecopipe.checkpoint.manifest import Part
from hecopipe.errors import HecopipeError, SetbackError
from hecopipe.files import FileRef
from hecopipe.link.file_inbox import FileInbox
from hecopipe.pipeline.messages import Saved
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.keeping.cadence import PACE
from hecopipe.scheduler.keeping.origin import Origin
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.tasks import Alarm

log = logging.getLogger(__name__)


@dataclass
class _Checkpoint:
    name: str
    step: int
    is_final: bool  # no step follows that could show its weights to be bad
    parts: dict[str, Sequence[Part]] = field(default_factory=dict)  # by node


class StageKeeper:
    def __init__(
        self,
        job: Job,
        epoch: int,
        stages: Mapping[str, StageClient],
        inbox: FileInbox,
        failure: Alarm,
    ) -> None:
        self._job, self._epoch, self._stages = job, epoch, stages
        self._inbox, self._failure = inbox, failure
        self.rates_mbit: Mapping[str, float] = {}  # from each node to the scheduler
        self._pending: dict[str, _Checkpoint] = {}  # oldest first
        self._newest: _Checkpoint | None = None
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._copying: asyncio.Task[None] | None = None

    def adopt(self, origin: Origin, held: Mapping[str, Sequence[FileRef]]) -> None:
        """The checkpoint that was loaded may be the one to copy."""
        if origin.manifest:
            self._newest = _Checkpoint(origin.manifest.name, origin.step, is_final=False)
            for node, files in held.items():
                taken = [part for each in self._newest.parts.values() for part in each]
                own = (part for part in origin.parts if part.file in files and part not in taken)
                self._newest.parts[node] = list(own)
            self._copy_if_due(self._newest)

    def name_if_due(self, step: int) -> str:
        """For a round that is being handed out."""
        job, steps = self._job, [each.step for each in self._pending.values()]
        is_disk_behind = bool(steps) and steps[0] + 1 < job.status.step
        if is_disk_behind or not job.cadence.is_save_due(step, max(steps, default=0)):
            return ""
        return self.begin(step, is_final=False)

    def begin(self, step: int, *, is_final: bool) -> str:
        name = self._job.catalog.begin(step)
        self._pending[name] = _Checkpoint(name, step, is_final)
        self._start(self._save(self._pending[name]))
        return name

    def on_saved(self, node: str, saved: Saved) -> None:
        if saved.checkpoint in self._pending and node in self._stages:
            self._pending[saved.checkpoint].parts[node] = saved.parts
            self._tell()

    def on_step(self) -> None:
        self._tell()

    async def finish_saving(self) -> None:
        """Once the pipeline is empty."""
        for checkpoint in self._pending.values():
            checkpoint.is_final = True
        self._tell()
        await self._until(lambda: not self._pending)

    async def copy_now(self) -> None:
        if self._copying:
            self._copying.cancel()
            await asyncio.wait([self._copying])
        if self._newest and self._newest.name not in self._job.catalog.copied:
            await self._copy(self._newest, pace=0.0)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._job.catalog.in_use.clear()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._failure.ring_if_failed)
        return task

    async def _save(self, checkpoint: _Checkpoint) -> None:
        job, step = self._job, checkpoint.step
        await self._until(lambda: job.status.step >= step)
        started = time.monotonic()
        await self._until(lambda: len(checkpoint.parts) == len(self._stages))
        job.cadence.write_s = time.monotonic() - started
        await self._until(lambda: checkpoint.is_final or job.status.step > step)
        await self._until(lambda: next(iter(self._pending)) == checkpoint.name)
        parts = [part for each in checkpoint.parts.values() for part in each]
        await job.commit_checkpoint(checkpoint.name, step, parts)
        self._newest = self._pending.pop(checkpoint.name)
        self._tell()
        if not checkpoint.is_final:
            self._copy_if_due(checkpoint)

    def _copy_if_due(self, checkpoint: _Checkpoint) -> None:
        is_copying = self._copying and not self._copying.done()
        if not is_copying and self._job.cadence.is_copy_due():
            self._job.catalog.in_use.add(checkpoint.name)
            self._copying = self._start(self._copy(checkpoint, PACE))

    def _tell(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._news.wait()

    async def _copy(self, checkpoint: _Checkpoint, pace: float) -> None:
        """One node after another, since they may share a channel."""
        job, started = self._job, time.monotonic()
        files = {node: [part.file for part in parts] for node, parts in checkpoint.parts.items()}
        job.catalog.in_use.add(checkpoint.name)
        try:
            for node in filter(files.get, files):
                rate_mbit = pace * self.rates_mbit.get(node, 0.0)
                await self._stages[node].send_parts(self._epoch, None, files[node], rate_mbit)
            await self._inbox.settle()
        except SetbackError as error:  # the next checkpoint may have better luck
            log.warning("the checkpoint of step %d was not copied: %s", checkpoint.step, error)
            return
        except HecopipeError as error:
            raise HecopipeError(f"a checkpoint could not be copied: {error}") from None
        finally:
            job.catalog.in_use.discard(checkpoint.name)
        if all(map(job.catalog.vault.has, files.values())):
            if pace:
                job.cadence.copy_s = time.monotonic() - started
            await job.on_copied(checkpoint.name, checkpoint.step)
