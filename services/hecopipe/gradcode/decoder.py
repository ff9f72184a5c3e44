"""The scheduler's side of a scheme: the duties of a round, and when its replies are enough."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from hecopipe.gradcode.messages import PartitionResult, Task, Term, WorkRequest, WorkResult
from hecopipe.gradcode.schemes import PgcFresh, Scheme


@dataclass(frozen=True)
class DecodedGradient:
    """The mean gradient is the weighted sum of these replies."""

    weighted: tuple[tuple[float, WorkResult], ...]
    # The gradients in it that no earlier step has used.
    news: tuple[PartitionResult, ...]
    # Steps since the weights that its oldest gradient was computed at.
    staleness: int
    stragglers: tuple[int, ...]


class Decoder:
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._round = self._step = 0
        self._answered: dict[int, WorkResult] = {}  # by seat, in the order of arrival
        self._used: set[tuple[int, int]] = set()  # partition and step

    def begin(self, round_index: int, step: int) -> WorkRequest:
        """The order, with every seat's duty."""
        self._round, self._step = round_index, step
        scheme = self.scheme
        duties = tuple(Task(rank, scheme.terms(rank, step)) for rank in range(scheme.n))
        return WorkRequest(round_index, step, duties, False, scheme.reuse_steps, scheme.late_steps)

    def accept(self, reply: WorkResult) -> None:
        if reply.round == self._round:
            self._answered.setdefault(reply.seat, reply)

    def extra_tasks(self) -> list[Task]:
        """What to ask for besides, in view of the replies so far. Each is returned once."""
        return []

    def awaited(self) -> list[int]:
        return self.scheme.awaited(list(self._answered))

    def decode(self) -> DecodedGradient | None:
        """Ends the round, unless more replies are needed."""
        if (weighted := self._weigh()) is None:
            return None
        parts = {(p.partition, p.step): p for _, reply in weighted for p in reply.parts}
        news = tuple(part for key, part in sorted(parts.items()) if key not in self._used)
        oldest = self._step - max(self.scheme.reuse_steps, self.scheme.late_steps)
        self._used = {key for key in self._used | parts.keys() if key[1] > oldest}
        stragglers = tuple(rank for rank in range(self.scheme.n) if rank not in self._answered)
        self._answered, self._round = {}, -1
        return DecodedGradient(
            tuple(weighted), news, self._step - min(step for _, step in parts), stragglers
        )

    def _weigh(self) -> list[tuple[float, WorkResult]] | None:
        weights = self.scheme.weigh(list(self._answered))
        # In the order of the seats, so that the sum's rounding does not depend on timing.
        return [(weights[s], self._answered[s]) for s in sorted(weights)] if weights else None


class TableDecoder(Decoder):
    """Keeps the newest gradient of each partition, late replies included. Where an entry is too
    old, waiting for its seat could mean waiting for a straggler, so the other holders that have
    answered are asked for it too."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self._table: dict[int, WorkResult] = {}
        self._asked: set[tuple[int, int]] = set()  # seat and partition
        self._first_step = 0

    def begin(self, round_index: int, step: int) -> WorkRequest:
        request = super().begin(round_index, step)
        self._first_step = self._first_step or step
        self._asked = {(task.seat, task.terms[0].partition) for task in request.duties}
        return replace(request, duties=tuple(map(self._weighed_against_lateness, request.duties)))

    def accept(self, reply: WorkResult) -> None:
        super().accept(reply)
        partition = reply.parts[0].partition
        if reply.step > max(self._step_of(partition), self._step - self.scheme.late_steps - 1):
            self._table[partition] = reply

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

    def _weighed_against_lateness(self, task: Task) -> Task:
        """Finishing makes a late worker late again, for an entry that the next holder most likely
        replaces. That pays only where the partition has missed a whole rotation."""
        age = self._step - self._step_of(task.terms[0].partition)
        return replace(task, drops_when_late=age < self.scheme.c)

    def _has_quorum(self) -> bool:
        return self.scheme.is_quorum(self._answered)

    def _step_of(self, partition: int) -> int:
        """An entry that is still empty ages from the start."""
        return self._table[partition].step if partition in self._table else self._first_step - 1

    def _holders_of_overdue(self) -> set[tuple[int, int]]:
        scheme, oldest = self.scheme, self._step - self.scheme.late_steps
        held = ((rank, p) for rank in range(scheme.n) for p in scheme.holds(rank))
        return {(rank, p) for rank, p in held if self._step_of(p) < oldest}


class EvaluationScheme(Scheme):
    """For evaluation, under any scheme: each share of the held-out data once, from any holder."""

    def terms(self, rank: int, step: int) -> tuple[Term, ...]:
        return (Term(rank),)

    def is_quorum(self, answered: Collection[int]) -> bool:
        return len({share for rank in answered for share in self.holds(rank)}) == self.n


def make_decoder(scheme: Scheme) -> Decoder:
    return (
        TableDecoder(scheme) if isinstance(scheme, PgcFresh | EvaluationScheme) else Decoder(scheme)
    )
