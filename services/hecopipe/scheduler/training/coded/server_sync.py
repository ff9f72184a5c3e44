"""The base of the sync strategies that keep a job's weights on the scheduler."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import partial

from hecopipe.core.tasks import FailureSignal
from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.messages import Usage
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.checkpointing.manager import CheckpointManager
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.scheduler.training.coded.setup import WorkerSetup
from hecopipe.scheduler.training.strategy import Evaluation, Step
from hecopipe.schema.status import SCHEDULER, HeldPartitions


class ServerSync(ABC):
    def __init__(
        self, job: Job, setup: WorkerSetup, supervisor: Supervisor, compute: ComputeThread
    ) -> None:
        self._job, self._supervisor, self._compute = job, supervisor, compute
        self.setup, self.failure = setup, FailureSignal()
        self.checkpoints = CheckpointManager(job, [SCHEDULER], self.failure)
        self._writes: set[asyncio.Task[None]] = set()
        self.wire_bytes = 0  # `sent_bytes` at the last step, or at the start of training

    @property
    def sent_bytes(self) -> int:
        nodes = sum(usage.wire_bytes for _, usage in self.usage_by_node())
        return self._supervisor.endpoint.wire_bytes + nodes

    @property
    @abstractmethod
    def error(self) -> Exception | None:
        """Why the job cannot go on. Training then pauses, so that its weights can be saved."""

    @abstractmethod
    async def run_workers(self, first: Sequence[Sequence[Member]]) -> None:
        """Keep the workers running until cancelled, starting on these groups of nodes."""

    @abstractmethod
    async def wait_until_loaded(self) -> None: ...

    @abstractmethod
    def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]: ...

    @abstractmethod
    async def evaluate(self) -> Evaluation | None: ...

    @abstractmethod
    def damage(self, coded: CodecStats) -> float: ...

    @abstractmethod
    def holdings(self) -> tuple[HeldPartitions, ...]: ...

    @abstractmethod
    def usage_by_node(self) -> Iterator[tuple[str, Usage]]:
        """Yield a node's totals for each replica that it has been in."""

    async def snapshot(self, checkpoint: str) -> None:
        snapshot = await self._compute.call(partial(self.setup.server.snapshot, checkpoint))

        async def write() -> None:
            parts = await asyncio.to_thread(snapshot.write, self._job.catalog.checkpoint_store)
            self.checkpoints.on_saved(SCHEDULER, checkpoint, parts)

        self._writes = {each for each in self._writes if not each.done()}
        self._writes.add(self.failure.start(write()))

    async def close(self) -> None:
        self.checkpoints.close()
        await asyncio.gather(*self._writes, return_exceptions=True)
