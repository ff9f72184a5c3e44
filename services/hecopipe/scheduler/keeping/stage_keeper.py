"""Checkpoints of one plan: each stage saves its parts, and now and then sends them here."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from hecopipe.checkpoint.manifest import Part
from hecopipe.errors import HecopipeError, SetbackError
from hecopipe.link.file_inbox import FileInbox
from hecopipe.pipeline.messages import Saved
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.keeping.cadence import PACE
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.tasks import Alarm

log = logging.getLogger(__name__)


@dataclass
class _Checkpoint:
    name: str
    step: int
    is_final: bool  # no step follows that could show its weights to be bad
    parts: dict[str, tuple[Part, ...]] = field(default_factory=dict)  # by node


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
        self._pending: _Checkpoint | None = None
        self._newest: _Checkpoint | None = None
        self._news = asyncio.Event()
        self._saving: asyncio.Task[None] | None = None
        self._copying: asyncio.Task[None] | None = None

    def name_if_due(self, step: int) -> str:
        """For a round that is being handed out."""
        if self._pending or not self._job.cadence.is_save_due(step):
            return ""
        return self.begin(step, is_final=False)

    def begin(self, step: int, *, is_final: bool) -> str:
        self._pending = _Checkpoint(self._job.catalog.begin(step), step, is_final)
        self._saving = self._start(self._save(self._pending))
        return self._pending.name

    def on_saved(self, node: str, saved: Saved) -> None:
        if self._pending and self._pending.name == saved.checkpoint and node in self._stages:
            self._pending.parts[node] = saved.parts
            self._news.set()

    def on_step(self) -> None:
        self._news.set()

    async def finish_saving(self) -> None:
        """Once the pipeline is empty."""
        if self._pending and self._saving:
            self._pending.is_final = True
            self._news.set()
            await asyncio.shield(self._saving)

    async def copy_now(self) -> None:
        if self._copying:
            self._copying.cancel()
            await asyncio.wait([self._copying])
        if self._newest and self._newest.name not in self._job.catalog.copied:
            await self._copy(self._newest, pace=0.0)

    def close(self) -> None:
        for task in filter(None, (self._saving, self._copying)):
            task.cancel()
        self._job.catalog.in_use.clear()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._failure.ring_if_failed)
        return task

    async def _save(self, checkpoint: _Checkpoint) -> None:
        job, step = self._job, checkpoint.step
        await self._until(lambda: job.status.step >= step)
        started = time.monotonic()
        await self._until(lambda: len(checkpoint.parts) == len(self._stages))
        job.cadence.write_s = time.monotonic() - started
        await self._until(lambda: checkpoint.is_final or job.status.step > step)
        parts = [part for each in checkpoint.parts.values() for part in each]
        await job.commit_checkpoint(checkpoint.name, step, parts)
        self._pending, self._newest = None, checkpoint
        is_copying = self._copying and not self._copying.done()
        if not (is_copying or checkpoint.is_final) and job.cadence.is_copy_due():
            self._copying = self._start(self._copy(checkpoint, PACE))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news.clear()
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
