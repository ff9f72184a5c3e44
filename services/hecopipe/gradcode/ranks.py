"""Assigning ranks to workers. Ranks outlive workers, so losing one changes no step's rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hecopipe.gradcode.messages import Task
from hecopipe.gradcode.schemes import Scheme


def next_assignment(
    scheme: Scheme, assigned: Mapping[int, str], workers: Collection[str]
) -> tuple[int, str] | None:
    """Return a rank and the worker to give it to, or None once all are assigned evenly."""
    if not workers:
        return None
    counts = Counter(assigned.values())
    rank = next((rank for rank in range(scheme.n) if rank not in assigned), None)
    if rank is None:
        rank = max(assigned, key=lambda each: (counts[assigned[each]], each))
        if counts[assigned[rank]] < min(counts[name] for name in workers) + 2:
            return None
    wanted = set(scheme.holds(rank))

    def load(name: str) -> tuple[int, int]:
        """Count ranks, then shared partitions: two copies on one worker add no redundancy."""
        own = (each for each, holder in assigned.items() if holder == name)
        return counts[name], sum(len(wanted.intersection(scheme.holds(each))) for each in own)

    return rank, min(workers, key=load)


def rotated(tasks: Sequence[Task], step: int) -> list[Task]:
    """Order the tasks of a worker with several ranks, so that no partition always straggles.

    The ranks take turns to come first, and the rest are computed only while the step waits.
    """
    first = step % max(1, len(tasks))
    ordered = [*tasks[first:], *tasks[:first]]
    return [*ordered[:1], *(replace(task, drops_when_late=True) for task in ordered[1:])]
