"""The recovery policy for workers: a failed one is replaced while the others go on."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from hecopipe.core.errors import HecopipeError, InputError, RetryableError, describe
from hecopipe.scheduler.cluster.registry import (
    SILENT_AFTER_S,
    Member,
    NodeLostError,
    NodeSilentError,
    Registry,
)
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES, failed_too_often
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.spec import TrainSpec

log = logging.getLogger(__name__)

_POLL_S = 0.1
_BACKOFF_S = 120.0  # for a process that has failed, as for lack of memory


def role_in_worker(spec: TrainSpec) -> str:
    return "stage" if spec.has_pipelined_workers else "worker"


class ReplacementPolicy:
    """Assigns nodes to all of a coded job's replicas: the `first` groups, and then idle nodes."""

    def __init__(
        self,
        job: Job,
        registry: Registry,
        first: Sequence[Sequence[Member]],
        any_loaded: Callable[[], bool],
    ) -> None:
        self._job, self._registry, self._any_loaded = job, registry, any_loaded
        self._first, self._active = list(first), set[str]()
        self._size, self._role = job.spec.wanted_stages or 1, role_in_worker(job.spec)
        self._groups, self._group_of = count(), dict[str, int]()  # each node's latest
        self._failed_at: dict[int, float] = {}  # by incarnation
        self._losses: Counter[str] = Counter()
        self._failures: Counter[int] = Counter()  # by step
        self._deaths: Counter[tuple[int, str]] = Counter()  # by step and name

    async def select(self) -> Sequence[Member]:
        if self._first:
            members = self._first.pop(0)
        else:
            while len(ready := self._ready()) < self._size:
                await asyncio.sleep(_POLL_S)
            # What is left of a pipeline stays together, since those nodes have their layers.
            ready.sort(key=lambda m: (self._losses[m.name], self._group_of.get(m.name, math.inf)))
            members = ready[: self._size]
            names = " and ".join(member.name for member in members)
            news = f"node {names} joins the" if self._size == 1 else f"nodes {names} join the"
            self._job.note(f"{news} workers")
        self._active.update(member.name for member in members)
        self._group_of |= dict.fromkeys((member.name for member in members), next(self._groups))
        return members

    async def recover(self, error: Exception, members: Sequence[Member]) -> None:
        job, names = self._job, [member.name for member in members]
        if isinstance(error, RetryableError) and not isinstance(error, NodeLostError):
            try:  # a broken link may be the first sign of a restart
                error = next(iter(await self._registry.find_lost(members)), error)
            except asyncio.CancelledError:  # the others have finished the job meanwhile
                job.note(describe(error))
                raise
        elif not isinstance(error, HecopipeError):
            log.error("worker %s was lost", "+".join(names), exc_info=error)
        named = error.node if isinstance(error, HecopipeError) else ""
        blamed = [member for member in members if member.name == named] or members
        self._active.difference_update(names)
        job.totals.recoveries += 1
        self._losses.update(member.name for member in blamed)
        step, is_cut_off = job.status.step, isinstance(error, RetryableError) and job.has_trained
        if is_cut_off or isinstance(error, NodeLostError):
            if not isinstance(error, NodeSilentError):
                self._deaths.update((step, name) for name in names)
            have_all_died = all(self._deaths[step, name] for name in self._active)
            if max(self._deaths[step, name] for name in names) >= MAX_FAILURES and have_all_died:
                raise failed_too_often(error)
        else:
            self._failed_at |= {member.info.incarnation: time.monotonic() for member in blamed}
            self._failures[step] += 1
            # A step that fails on one worker after another would be retried for ever.
            is_hopeless = self._failures[step] >= (job.spec.workers or 1) or not self._active
            if is_hopeless or (isinstance(error, InputError) and not self._any_loaded()):
                raise error
        work = "its rows go" if job.spec.local_steps else "its partitions go"
        sequel = f"{work} to the others" if self._active else "waiting for a new worker"
        job.note(f"{describe(error)}; {sequel}")
        await self._wait_for_survivors([member for member in members if member not in blamed])

    async def _wait_for_survivors(self, members: Sequence[Member]) -> None:
        """Give a pipeline's other nodes time to leave it, so that no spare displaces them."""
        give_up_at = time.monotonic() + SILENT_AFTER_S
        while any(member.info.epoch for member in members) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_S)

    def _ready(self) -> list[Member]:
        return list(filter(self._is_ready, self._registry.idle(self._role)))

    def _is_ready(self, member: Member) -> bool:
        failed_at = self._failed_at.get(member.info.incarnation)
        is_backing_off = failed_at is not None and time.monotonic() - failed_at < _BACKOFF_S
        # A node that was counted lost must first have left its old session.
        return not (is_backing_off or member.info.epoch or member.name in self._active)
