"""The scheduler's side of a scheme: each request's tasks, and when its results are enough."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from hecopipe.gradcode.messages import PartitionResult, Task, Term, WorkRequest, WorkResult
from hecopipe.gradcode.schemes import PgcFresh, Scheme


@dataclass(frozen=True)
class DecodedGradient:
    """The results whose weighted sum is a step's mean gradient."""

    weighted: tuple[tuple[float, WorkResult], ...]
    fresh_parts: tuple[PartitionResult, ...]  # the gradients that no earlier step has used
    staleness: int  # the age of the oldest gradient, in steps
    stragglers: tuple[int, ...]


class Decoder:
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._request_id = self._step = 0
        self._answered: dict[int, WorkResult] = {}  # by rank, in the order of arrival
        self._used: set[tuple[int, int]] = set()  # partition and step

    def begin(self, request_id: int, step: int) -> WorkRequest:
        """Start collecting results, and return the request with every rank's task."""
        self._request_id, self._step = request_id, step
        scheme = self.scheme
        tasks = tuple(Task(rank, scheme.terms(rank, step)) for rank in range(scheme.n))
        return WorkRequest(request_id, step, tasks, False, scheme.reuse_steps, scheme.late_steps)

    def accept(self, result: WorkResult) -> None:
        if result.round == self._request_id:
            self._answered.setdefault(result.seat, result)

    def extra_tasks(self) -> list[Task]:
        """Return further tasks that the results so far call for. Each is returned once."""
        return []

    def awaited(self) -> list[int]:
        return self.scheme.awaited(list(self._answered))

    def decode(self) -> DecodedGradient | None:
        """End the request and return its gradient, or return None if more results are needed."""
        if (weighted := self._weigh()) is None:
            return None
        parts = {(p.partition, p.step): p for _, result in weighted for p in result.parts}
        fresh_parts = tuple(part for key, part in sorted(parts.items()) if key not in self._used)
        oldest = self._step - max(self.scheme.reuse_steps, self.scheme.late_steps)
        self._used = {key for key in self._used | parts.keys() if key[1] > oldest}
        stragglers = tuple(rank for rank in range(self.scheme.n) if rank not in self._answered)
        self._answered, self._request_id = {}, -1
        staleness = self._step - min(step for _, step in parts)
        return DecodedGradient(tuple(weighted), fresh_parts, staleness, stragglers)

    def _weigh(self) -> list[tuple[float, WorkResult]] | None:
        weights = self.scheme.weigh(list(self._answered))
        # In rank order, so that the sum's rounding does not depend on timing.
        return [(weights[s], self._answered[s]) for s in sorted(weights)] if weights else None


class TableDecoder(Decoder):
    """Keeps the newest gradient of each partition, late results included.

    An overdue entry's rank may be a straggler, so other holders that have answered are asked too.
    """

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self._table: dict[int, WorkResult] = {}
        self._asked: set[tuple[int, int]] = set()  # rank and partition
        self._first_step = 0

    def begin(self, request_id: int, step: int) -> WorkRequest:
        request = super().begin(request_id, step)
        self._first_step = self._first_step or step
        self._asked = {(task.seat, task.terms[0].partition) for task in request.duties}
        return replace(request, duties=tuple(map(self._with_drop_rule, request.duties)))

    def accept(self, result: WorkResult) -> None:
        super().accept(result)
        partition = result.parts[0].partition
        if result.step > max(self._step_of(partition), self._step - self.scheme.late_steps - 1):
            self._table[partition] = result

    def extra_tasks(self) -> list[Task]:
        if not self._has_quorum():
            return []
        wanted = sorted(self._holders_of_overdue() - self._asked)
        asked = [(rank, partition) for rank, partition in wanted if rank in self._answered]
        self._asked.update(asked)
        return [Task(rank, (Term(partition),), drops_when_late=True) for rank, partition in asked]

    def awaited(self) -> list[int]:
        if not self._has_quorum():
            return super().awaited()
        return sorted({rank for rank, _ in self._holders_of_overdue() & self._asked})

    def _weigh(self) -> list[tuple[float, WorkResult]] | None:
        if not self._has_quorum() or self._holders_of_overdue():
            return None
        return [(1 / len(self._table), self._table[p]) for p in sorted(self._table)]

    def _with_drop_rule(self, task: Task) -> Task:
        """Drop a late task, unless its partition has missed a whole rotation."""
        # Finishing makes the worker late again, for an entry that the next holder likely replaces.
        age = self._step - self._step_of(task.terms[0].partition)
        return replace(task, drops_when_late=age < self.scheme.c)

    def _has_quorum(self) -> bool:
        return self.scheme.is_quorum(self._answered)

    def _step_of(self, partition: int) -> int:
        """Return the step of a partition's entry. An empty entry ages from the first step."""
        return self._table[partition].step if partition in self._table else self._first_step - 1

    def _holders_of_overdue(self) -> set[tuple[int, int]]:
        scheme, oldest = self.scheme, self._step - self.scheme.late_steps
        held = ((rank, p) for rank in range(scheme.n) for p in scheme.holds(rank))
        return {(rank, p) for rank, p in held if self._step_of(p) < oldest}


class EvaluationScheme(Scheme):
    """Evaluates each share of the held-out data once, on any rank that holds it."""

    def terms(self, rank: int, step: int) -> tuple[Term, ...]:
        return (Term(rank),)

    def is_quorum(self, answered: Collection[int]) -> bool:
        return len({share for rank in answered for share in self.holds(rank)}) == self.n


def make_decoder(scheme: Scheme) -> Decoder:
    uses_table = isinstance(scheme, PgcFresh | EvaluationScheme)
    return TableDecoder(scheme) if uses_table else Decoder(scheme)
