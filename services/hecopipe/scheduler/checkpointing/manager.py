"""The one path by which a checkpoint is saved, whoever holds the weights.

The trainer names a checkpoint along with a step. After that step each holder writes its parts, and
reports them. The manifest is written once all are on disk and the next step's loss is finite.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from hecopipe.checkpoint.manifest import Part
from hecopipe.core.tasks import FailureSignal, Notifier
from hecopipe.scheduler.state.job import Job


@dataclass
class Checkpoint:
    name: str
    step: int
    is_final: bool = False  # no step follows that could show its weights to be bad
    ends_plan: bool = False  # so no time is left to back it up in the background
    parts: dict[str, Sequence[Part]] = field(default_factory=dict)  # by holder


class CheckpointManager:
    """Commits what the `holders` save. They are a pipeline's nodes, or the scheduler itself."""

    def __init__(
        self,
        job: Job,
        holders: Collection[str],
        failure: FailureSignal,
        on_commit: Callable[[Checkpoint], None] = lambda _: None,
    ) -> None:
        self._job, self._holders, self._failure, self._on_commit = job, holders, failure, on_commit
        self._pending: dict[str, tuple[Checkpoint, asyncio.Task[None]]] = {}  # oldest first
        self._changed = Notifier()

    def begin_if_due(self, step: int) -> str:
        """Return the name of the checkpoint to save after this step, or an empty string."""
        job, steps = self._job, [each.step for each, _ in self._pending.values()]
        is_disk_behind = bool(steps) and steps[0] + 1 < job.status.step
        if is_disk_behind or not job.cadence.is_save_due(step, max(steps, default=0)):
            return ""
        return self._begin(Checkpoint(job.catalog.begin(step), step))

    def on_saved(self, holder: str, name: str, parts: Sequence[Part]) -> None:
        if name in self._pending and holder in self._holders:
            self._pending[name][0].parts[holder] = parts
            self._changed.notify()

    def on_step(self) -> None:
        self._changed.notify()

    async def save_now(
        self, snapshot: Callable[[str], Awaitable[None]], *, ends_plan: bool = True
    ) -> None:
        """Commit a checkpoint of the last step, while no step is in flight.

        If there is none yet, `snapshot` is called to make the holders write one under that name.
        """
        job = self._job
        for checkpoint, task in list(self._pending.values()):
            checkpoint.is_final, checkpoint.ends_plan = True, ends_plan
            if checkpoint.step > job.status.step:  # that step was given up
                task.cancel()
                del self._pending[checkpoint.name]
        self._changed.notify()
        await self._changed.wait_for(lambda: not self._pending)
        if job.cadence.checkpoint_step < (step := job.status.step):
            checkpoint = Checkpoint(
                job.catalog.begin(step), step, is_final=True, ends_plan=ends_plan
            )
            await snapshot(self._begin(checkpoint))
            await self._changed.wait_for(lambda: not self._pending)

    def close(self) -> None:
        for _, task in self._pending.values():
            task.cancel()
        self._job.catalog.in_use.clear()

    def _begin(self, checkpoint: Checkpoint) -> str:
        self._pending[checkpoint.name] = checkpoint, self._failure.start(self._commit(checkpoint))
        return checkpoint.name

    async def _commit(self, checkpoint: Checkpoint) -> None:
        job, step, wait_for = self._job, checkpoint.step, self._changed.wait_for
        await wait_for(lambda: job.status.step >= step)
        started = time.monotonic()
        await wait_for(lambda: len(checkpoint.parts) == len(self._holders))
        job.cadence.write_s = time.monotonic() - started
        await wait_for(lambda: checkpoint.is_final or job.status.step > step)
        await wait_for(lambda: next(iter(self._pending)) == checkpoint.name)
        await job.flush()  # or a power cut could keep the checkpoint and lose its steps' metrics
        parts = [part for each in checkpoint.parts.values() for part in each]
        await job.catalog.commit(checkpoint.name, step, job.request, parts)
        job.cadence.checkpoint_step, job.totals.crashes = step, 0
        job.update()
        await job.catalog.prune(step)
        del self._pending[checkpoint.name]
        self._changed.notify()
        self._on_commit(checkpoint)
