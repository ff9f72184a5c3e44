"""A node's part in gradient coding, as a state machine: work requests in, results out."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hecopipe import codec
from hecopipe.codec import lattice
from hecopipe.core.errors import PeerError
from hecopipe.core.seeds import derive_seed
from hecopipe.data.batches import Partitioning
from hecopipe.data.records import Records
from hecopipe.gradcode.messages import (
    PartitionResult,
    RequestEnd,
    Task,
    Usage,
    WeightUpdate,
    WorkAck,
    WorkRequest,
    WorkResult,
)
from hecopipe.gradcode.work_queue import WorkQueue
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.coded.flat import apply_update, encode_sum, weighted_sum
from hecopipe.training.coded.learner import Gradient, Learner, PassCancelled, Score

# Messages with their `time.monotonic` arrival times. The event loop's thread appends to it.
Inbox = deque[tuple[float, WorkRequest | RequestEnd]]


class Worker:
    """Computes its data partitions' gradients, and sends the weighted sums that tasks ask for."""

    def __init__(
        self,
        learner: Learner,
        spec: TrainSpec,
        rows: int,
        inbox: Inbox,
        send: Callable[[WorkAck | WorkResult, WorkRequest], None],
        on_progress: Callable[[], None],
    ) -> None:
        """`send` also gets the request that it answers. `on_progress` is called during passes."""
        self._on_progress = on_progress
        self._learner, self._spec, self._inbox, self._send = learner, spec, inbox, send
        self._partitioning = Partitioning.of(rows, spec)
        self._work_queue = WorkQueue()
        self._shards: dict[tuple[int, bool], Records] = {}
        self._gradients: dict[int, Gradient] = {}
        self._parts: dict[tuple[int, bool], PartitionResult] = {}
        self._arrived_at: dict[int, float] = {}  # by request ID
        self._usage = Usage()

    @property
    def has_trained(self) -> bool:
        return self._usage.gradients > 0

    def checksum(self) -> int:
        return lattice.checksum(self._learner.weights)

    def hold(self, partition: int, is_held_out: bool, path: Path) -> None:
        self._shards[partition, is_held_out] = Records(path)

    def advance(self) -> bool:
        """Do one piece of work. Return False if there is none until another message comes."""
        work_queue = self._work_queue
        self._read_inbox()
        if task := work_queue.finished_task():
            self._send(self._result(task), work_queue.request)
        elif request := work_queue.take():
            self._take(request)
        elif (partition := work_queue.next_partition()) is not None:
            self._compute(partition)
        else:
            return False
        return True

    def _read_inbox(self) -> None:
        while self._inbox:
            arrived_at, message = self._inbox.popleft()
            if isinstance(message, WorkRequest):
                self._arrived_at.setdefault(message.round, arrived_at)
                self._work_queue.receive(message)
            else:
                self._work_queue.on_request_end(message)

    def _is_wanted(self) -> bool:
        self._on_progress()
        self._read_inbox()
        return self._work_queue.is_worth_finishing

    def _take(self, request: WorkRequest) -> None:
        self._arrived_at = {k: at for k, at in self._arrived_at.items() if k >= request.round}
        for partition in () if request.evaluates else self._work_queue.expired(self._gradients):
            del self._gradients[partition]
        if request.update:
            self._apply(request.update)
        self._send(WorkAck(self._usage), self._work_queue.request)

    def _apply(self, update: WeightUpdate) -> None:
        weights, statistics = self._learner.weights, self._learner.statistics
        apply_update(weights, update)
        if len(statistics):
            statistics.copy_(codec.decode(update.statistics, statistics.device, len(statistics)))

    def _compute(self, partition: int) -> None:
        request = self._work_queue.request
        shard = self._shards.get((partition, request.evaluates))
        if shard is None:
            raise PeerError(f"a work request names partition {partition}, which this worker lacks")
        with suppress(PassCancelled):
            if request.evaluates:
                score = self._learner.evaluate(list(shard), self._is_wanted)
            else:
                score = self._train(shard, partition, request)
            result = PartitionResult(partition, request.step, *score)
            self._parts[partition, request.evaluates] = result
            self._work_queue.on_computed(partition)

    def _train(self, shard: Records, partition: int, request: WorkRequest) -> Score:
        usage, started = self._usage, time.perf_counter()
        try:
            self._gradients[partition] = self._gradient(shard, partition, request)
            usage = replace(usage, gradients=usage.gradients + 1)
        finally:
            self._usage = replace(usage, compute_s=usage.compute_s + time.perf_counter() - started)
        return self._gradients[partition].score

    def _gradient(self, shard: Records, partition: int, request: WorkRequest) -> Gradient:
        rows = [shard[index] for index in self._partitioning.rows(partition, request.step)]
        seed = derive_seed(self._spec.seed, "dropout", request.step, partition) >> 1
        return self._learner.gradient(rows, request.targets, seed, self._is_wanted)

    def _result(self, task: Task) -> WorkResult:
        request = self._work_queue.request
        parts = tuple(self._parts[term.partition, request.evaluates] for term in task.terms)
        result = WorkResult(
            request.round, request.step, task.seat, parts, request.evaluates, usage=self._usage
        )
        if request.evaluates:
            return result
        gradients = [self._gradients[term.partition] for term in task.terms]
        total = weighted_sum(task.terms, [each.values for each in gradients])
        seed = derive_seed(self._spec.seed, "dither", request.step, task.seat)
        pieces, noise = encode_sum(total, self._spec, request.bits, seed)
        statistics = weighted_sum(task.terms, [each.statistics for each in gradients])
        return replace(
            result,
            pieces=pieces,
            statistics=codec.encode(statistics, "fp32"),
            bits=request.bits,
            noise=noise,
            held_s=time.monotonic() - self._arrived_at[request.round],
        )
