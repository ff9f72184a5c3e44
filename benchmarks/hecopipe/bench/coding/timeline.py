"""Simulate a coded job in virtual time, with HeCoPipe's own work queues and decoder.

Links take no time. No scheme's timing depends on the gradients' values, so none is computed. The
timeline says when each step ends, and which gradients it sums.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from hecopipe.gradcode.decoder import DecodedGradient, make_decoder
from hecopipe.gradcode.messages import PartitionResult, RequestEnd, Task, WorkRequest, WorkResult
from hecopipe.gradcode.schemes import Scheme
from hecopipe.gradcode.work_queue import WorkQueue

# Gives a gradient's duration from the worker, the step, and the gradients already begun in it.
Duration = Callable[[int, int, int], float]


@dataclass(frozen=True)
class Step:
    ends_at: float
    weights: dict[tuple[int, int], float]  # keyed by a gradient's partition and step
    staleness: int


class VirtualWorker:
    def __init__(self, rank: int, duration: Duration, send: Callable[[WorkResult], None]) -> None:
        self.rank, self._duration, self._send = rank, duration, send
        self.work_queue, self.done_at = WorkQueue(), math.inf
        self.begun: Counter[int] = Counter()  # the number of gradients begun in each step
        self.unsent: WorkRequest | None = None
        self._has_order_waiting = False
        self._partition: int | None = None
        self._parts: dict[int, PartitionResult] = {}

    def assign(self, request: WorkRequest, task: Task) -> None:
        earlier = self.unsent.duties if self.unsent else ()
        self.unsent = replace(request, duties=(*earlier, task))

    def finish(self) -> None:
        assert self._partition is not None
        self._parts[self._partition] = PartitionResult(
            self._partition, self.work_queue.request.step
        )
        self.work_queue.on_computed(self._partition)
        self._partition, self.done_at = None, math.inf

    def advance(self, now: float) -> None:
        work_queue = self.work_queue
        while True:
            if self.unsent and not self._has_order_waiting:
                work_queue.receive(self.unsent)
                self.unsent, self._has_order_waiting = None, True
            if self._partition is not None and work_queue.is_worth_finishing:
                return
            self._partition, self.done_at, request = None, math.inf, work_queue.request
            if task := work_queue.finished_task():
                parts = tuple(self._parts[term.partition] for term in task.terms)
                self._send(WorkResult(request.round, request.step, task.seat, parts))
            elif work_queue.take():
                self._has_order_waiting = False
            elif (partition := work_queue.next_partition()) is not None:
                self._partition = partition
                self.done_at = now + self._duration(
                    self.rank, request.step, self.begun[request.step]
                )
                self.begun[request.step] += 1
            else:
                return


class Timeline:
    def __init__(self, scheme: Scheme, duration: Duration) -> None:
        self._scheme, self._decoder = scheme, make_decoder(scheme)
        self.workers = [VirtualWorker(i, duration, self._decoder.accept) for i in range(scheme.n)]

    def __iter__(self) -> Iterator[Step]:
        now, decoder, workers = 0.0, self._decoder, self.workers
        for step in count(1):
            request = decoder.begin(step, step)
            duties = list(request.duties)
            while True:
                for task in duties:
                    workers[task.seat].assign(request, task)
                for task in duties:
                    workers[task.seat].advance(now)
                if decoded := decoder.decode():
                    break
                if not (duties := decoder.extra_tasks()):
                    first = min(workers, key=lambda worker: worker.done_at)
                    if (now := first.done_at) == math.inf:
                        return
                    first.finish()
                    first.advance(now)
            for worker in workers:
                worker.unsent = None
                worker.work_queue.on_request_end(RequestEnd(step + 1, step + 1))
            yield Step(now, self._weights(decoded), decoded.staleness)

    def _weights(self, decoded: DecodedGradient) -> dict[tuple[int, int], float]:
        weights: dict[tuple[int, int], float] = defaultdict(float)
        for weight, reply in decoded.weighted:
            terms = self._scheme.terms(reply.seat, reply.step)
            for term, part in zip(terms, reply.parts, strict=True):
                weights[part.partition, part.step] += weight * term.coefficient
        return dict(weights)
