"""The recovery policy for workers: a failed one is replaced while the others go on."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

from hecopipe.core.errors import HecopipeError, InputError, RetryableError, describe
from hecopipe.scheduler.cluster.registry import Member, NodeLostError, Registry
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES, failed_too_often
from hecopipe.scheduler.state.job import Job

log = logging.getLogger(__name__)

_POLL_S = 0.1
_BACKOFF_S = 120.0  # for a process that has failed, as for lack of memory


class ReplacementPolicy:
    """Assigns nodes to all of a coded job's replicas: the `first` nodes, and then any idle one."""

    def __init__(
        self, job: Job, registry: Registry, first: Sequence[Member], any_loaded: Callable[[], bool]
    ) -> None:
        self._job, self._registry, self._any_loaded = job, registry, any_loaded
        self._first, self._active = list(first), set[str]()
        self._failed_at: dict[int, float] = {}  # by incarnation
        self._losses: Counter[str] = Counter()
        self._failures: Counter[int] = Counter()  # by step
        self._deaths: Counter[tuple[int, str]] = Counter()  # by step and name

    async def select(self) -> Sequence[Member]:
        if self._first:
            member = self._first.pop(0)
        else:
            while not (ready := list(filter(self._is_ready, self._registry.idle("worker")))):
                await asyncio.sleep(_POLL_S)
            member = min(ready, key=lambda each: self._losses[each.name])
            self._job.note(f"node {member.name} joins the workers")
        self._active.add(member.name)
        return [member]

    async def recover(self, error: Exception, members: Sequence[Member]) -> None:
        (member,), job = members, self._job
        if isinstance(error, RetryableError) and not isinstance(error, NodeLostError):
            # A broken link may be the first sign of a restart.
            error = next(iter(await self._registry.find_lost(members)), error)
        elif not isinstance(error, HecopipeError):
            log.error("worker %s was lost", member.name, exc_info=error)
        self._active.remove(member.name)
        job.totals.recoveries += 1
        self._losses[member.name] += 1
        step, is_cut_off = job.status.step, isinstance(error, RetryableError) and job.has_trained
        if is_cut_off or isinstance(error, NodeLostError):
            self._deaths[step, member.name] += 1
            have_all_died = all(self._deaths[step, name] for name in self._active)
            if self._deaths[step, member.name] >= MAX_FAILURES and have_all_died:
                raise failed_too_often(error)
        else:
            self._failed_at[member.info.incarnation] = time.monotonic()
            self._failures[step] += 1
            # A step that fails on one worker after another would be retried for ever.
            is_hopeless = self._failures[step] >= (job.spec.workers or 1) or not self._active
            if is_hopeless or (isinstance(error, InputError) and not self._any_loaded()):
                raise error
        sequel = "its partitions go to the others" if self._active else "waiting for a new worker"
        job.note(f"{describe(error)}; {sequel}")

    def _is_ready(self, member: Member) -> bool:
        failed_at = self._failed_at.get(member.info.incarnation)
        is_backing_off = failed_at is not None and time.monotonic() - failed_at < _BACKOFF_S
        # A node that was counted lost must first have left its old session.
        return not (is_backing_off or member.info.epoch or member.name in self._active)
