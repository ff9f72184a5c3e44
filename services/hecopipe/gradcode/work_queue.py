"""A worker's side of every scheme: which gradient to compute next, and when to give one up.

A task asks for a weighted sum of partitions' gradients. One must be from the request's step,
and the others may be up to `reuse_steps` older, so the worker always renews its oldest first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from hecopipe.gradcode.messages import RequestEnd, Task, WorkRequest, is_awaited


class WorkQueue:
    def __init__(self) -> None:
        self.request = WorkRequest(0, 0)
        self._now = RequestEnd(0, 0)
        self._waiting: tuple[WorkRequest, bool] | None = None
        self._tasks: list[Task] = []
        self._computed_at: dict[int, int] = {}  # the step, by partition
        self._evaluated: set[int] = set()
        self._may_start_late = False

    def on_request_end(self, end: RequestEnd) -> None:
        if end.round > self._now.round:
            self._now = end

    def receive(self, request: WorkRequest) -> None:
        """Queue a request in place of any that waits. If it grows late here, it is skipped."""
        if self._waiting and (untaken := self._waiting[0]).round == request.round:
            request = replace(request, duties=untaken.duties + request.duties)
        # One that is late on arrival may still start: it is the newest that its link can bring.
        self._waiting = request, request.round < self._now.round
        self.on_request_end(RequestEnd(request.round, request.step))

    def take(self) -> WorkRequest | None:
        """Start on the request that was waiting, and return it. Call this between gradients."""
        if self._waiting is None:
            return None
        (request, self._may_start_late), self._waiting = self._waiting, None
        if request.round != self.request.round:
            self._tasks, self._evaluated = [], set()
        self._tasks += request.duties
        self.request = replace(request, update=None)
        return request

    def next_partition(self) -> int | None:
        """Return the partition to compute next. Call `finished_task` and `take` first."""
        may_start = self._is_current or (self._may_start_late and self.is_worth_finishing)
        self._may_start_late = False
        if not may_start:
            self._tasks = []
        return self._next_for(self._tasks[0]) if self._tasks else None

    @property
    def is_worth_finishing(self) -> bool:
        """Whether the decoder, or a later result of this worker, can use the running gradient."""
        request = self.request
        if self._is_current:
            return True
        if not self._tasks or self._tasks[0].drops_when_late:
            return False
        return self.is_awaited or self._now.step - request.step < request.reuse_steps

    @property
    def is_awaited(self) -> bool:
        return is_awaited(self.request, self._now)

    def task_finished_by(self, partition: int) -> Task | None:
        """Return the awaited task that lacks only the gradient which `next_partition` has named."""
        task, reuse_steps = self._tasks[0], self.request.reuse_steps
        others = (term.partition for term in task.terms if term.partition != partition)
        has_others = all(self._age(each) <= reuse_steps for each in others)
        return task if has_others and self.is_awaited else None

    def on_computed(self, partition: int) -> None:
        if self.request.evaluates:
            self._evaluated.add(partition)
        else:
            self._computed_at[partition] = self.request.step

    def forget(self, partition: int) -> None:
        self._computed_at.pop(partition, None)

    def finished_task(self) -> Task | None:
        """Remove the first task if it is complete, and return it if its result is awaited."""
        if not self._tasks or self._next_for(self._tasks[0]) is not None:
            return None
        task = self._tasks.pop(0)
        return task if self.is_awaited else None

    def expired(self, partitions: Iterable[int]) -> list[int]:
        """Return those partitions whose kept gradient is too old for any result."""
        return [p for p in partitions if self._age(p) > self.request.reuse_steps]

    @property
    def _is_current(self) -> bool:
        return self._now.round == self.request.round

    def _age(self, partition: int) -> float:
        return self.request.step - self._computed_at.get(partition, -math.inf)

    def _next_for(self, task: Task) -> int | None:
        partitions = [term.partition for term in task.terms]
        if self.request.evaluates:
            return next((p for p in partitions if p not in self._evaluated), None)
        oldest = max(partitions, key=self._age)
        is_done = self._age(oldest) <= self.request.reuse_steps and 0 in map(self._age, partitions)
        return None if is_done else oldest
