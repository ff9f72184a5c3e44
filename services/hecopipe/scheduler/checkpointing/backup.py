"""Copying a pipeline's checkpoints to the scheduler, so that they outlive a node."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping

from hecopipe.core.errors import HecopipeError, RetryableError
from hecopipe.scheduler.checkpointing.manager import Checkpoint
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.state.cadence import BACKUP_RATE_SHARE
from hecopipe.scheduler.state.job import Job

log = logging.getLogger(__name__)


class CheckpointBackup:
    def __init__(self, job: Job, group: ReplicaGroup[StageClient]) -> None:
        self._job, self._group = job, group
        self.rates_mbit: Mapping[str, float] = {}  # from each node to the scheduler
        self._newest: Checkpoint | None = None
        self._copying: asyncio.Task[None] | None = None

    def offer(self, checkpoint: Checkpoint) -> None:
        """Start copying the newest checkpoint in the background, if a copy is due."""
        self._newest, is_copying = checkpoint, self._copying and not self._copying.done()
        if not (is_copying or checkpoint.ends_plan) and self._job.cadence.is_copy_due():
            self._job.catalog.in_use.add(checkpoint.name)
            self._copying = self._group.failure.start(self._copy(checkpoint, BACKUP_RATE_SHARE))

    async def copy_now(self) -> None:
        """Copy the newest checkpoint at the links' full rate."""
        if self._copying:
            self._copying.cancel()
            await asyncio.wait([self._copying])
        if self._newest and self._newest.name not in self._job.catalog.copied:
            await self._copy(self._newest, rate_share=0.0)

    def close(self) -> None:
        if self._copying:
            self._copying.cancel()

    async def _copy(self, checkpoint: Checkpoint, rate_share: float) -> None:
        job, group, started = self._job, self._group, time.monotonic()
        files = {node: [part.file for part in parts] for node, parts in checkpoint.parts.items()}
        job.catalog.in_use.add(checkpoint.name)
        try:
            for node in filter(files.get, files):  # in turn, since they may share a channel
                rate_mbit = rate_share * self.rates_mbit.get(node, 0.0)
                await group.nodes[node].send_parts(group.plan_id, None, files[node], rate_mbit)
            await group.exchange.parts.settle()
        except RetryableError as error:  # the next checkpoint may have better luck
            log.warning("the checkpoint of step %d was not copied: %s", checkpoint.step, error)
            return
        except HecopipeError as error:
            raise HecopipeError(f"a checkpoint could not be copied: {error}") from None
        finally:
            job.catalog.in_use.discard(checkpoint.name)
        if all(map(job.catalog.checkpoint_store.has, files.values())):
            if rate_share:
                job.cadence.copy_s = time.monotonic() - started
            job.catalog.copied.add(checkpoint.name)
            job.cadence.backup_step = checkpoint.step
            job.update()
            await job.catalog.prune(job.cadence.checkpoint_step)
