"""Which worker has which seat. Seats outlive workers, so a loss changes no step's rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hecopipe.gradcode.messages import Task
from hecopipe.gradcode.schemes import Scheme


def next_assignment(
    scheme: Scheme, seated: Mapping[int, str], workers: Collection[str]
) -> tuple[int, str] | None:
    """A seat, and which of `workers` should take it: until all are taken, and evenly."""
    if not workers:
        return None
    counts = Counter(seated.values())
    rank = next((rank for rank in range(scheme.n) if rank not in seated), None)
    if rank is None:
        rank = max(seated, key=lambda each: (counts[seated[each]], each))
        if counts[seated[rank]] < min(counts[name] for name in workers) + 2:
            return None
    wanted = set(scheme.holds(rank))

    def burden(name: str) -> tuple[int, int]:
        """Two copies of a partition on one worker guard against nothing."""
        own = (each for each, holder in seated.items() if holder == name)
        return counts[name], sum(len(wanted.intersection(scheme.holds(each))) for each in own)

    return rank, min(workers, key=burden)


def rotated(duties: Sequence[Task], step: int) -> list[Task]:
    """For a worker with several seats. They take turns to come first, so that no partition is
    always the straggler, and the rest are done only while the step waits."""
    first = step % max(1, len(duties))
    turned = [*duties[first:], *duties[:first]]
    return [*turned[:1], *(replace(task, drops_when_late=True) for task in turned[1:])]
