"""The recovery policy for a pipeline: plan again, and go back to a checkpoint."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from hecopipe.checkpoint.manifest import Name
from hecopipe.core.errors import HecopipeError, RetryableError
from hecopipe.scheduler.cluster.registry import Member, NodeLostError, NodeSilentError, Registry
from hecopipe.scheduler.cluster.waiting import wait_for_nodes
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.planner.search import NoRoomError
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES, failed_too_often
from hecopipe.scheduler.state.job import Job, StopRequested
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import JobState, duration

_POLL_S = 0.1
_FIRST_BACKOFF_S = 120.0
_MEASURE_AGAIN_S = 60.0


class RollbackPolicy:
    """Selects a pipeline's nodes, and backs off from those that fail repeatedly."""

    def __init__(self, job: Job, registry: Registry, planning: Planning, blocks: int) -> None:
        self._job, self._registry, self._planning = job, registry, planning
        wanted, last_plan = job.spec.wanted_stages, job.status.plan
        self._min_nodes = wanted or (len(last_plan.nodes) if last_plan else 1)
        self._max_nodes, self._blocks = wanted or blocks, blocks
        self.members: list[Member] = []
        self._spares: list[Member] = []
        self.proven = set(last_plan.nodes if last_plan and job.has_trained else ())
        self.waits_for_memory = job.has_trained  # a job that has never fitted fails instead
        # Failures since the job had done `_steps_then` steps.
        self._steps_then, self._deaths, self._unexplained = job.totals.steps, Counter[str](), 0
        self._backoffs: dict[str, tuple[float, float]] = {}  # until when, and for how long

    @property
    def is_failing_again(self) -> bool:
        """Return whether the job has failed more than once since it last gained a step."""
        failures = self._unexplained + max(self._deaths.values(), default=0)
        return failures > 1 and self._job.totals.steps == self._steps_then

    async def select(self) -> Sequence[Member]:
        """Return the `members`, then the spares, which may have parts of a checkpoint to give."""
        job, registry = self._job, self._registry
        if job.should_stop.is_set():
            raise StopRequested
        await registry.find_lost([m for m in self.members if m.state == "silent"])
        usable = await wait_for_nodes(job, registry.grace_s, self._usable, self._min_nodes)
        known = job.status.plan.nodes if job.status.plan else job.totals.favourites
        chosen = sorted(usable, key=lambda member: member.name not in known)[: self._max_nodes]
        self.members = [member for member in usable if member in chosen]
        self._spares = [member for member in usable if member not in chosen]
        self._min_nodes = 1
        return self.members + self._spares

    async def recover(self, error: Exception, members: Sequence[Member]) -> None:
        if isinstance(error, RetryableError):
            if not self._job.should_stop.is_set():
                await self._count_failure(error, members)
                self._planning.forget_paths(error.node)
        elif isinstance(error, NoRoomError) and self.waits_for_memory:
            await self._wait_for_memory(error.need)
            self._planning.forget_capacities()
        elif isinstance(error, HecopipeError) and self._is_dispensable(error.node):
            self._back_off(error.node, str(error))
        else:
            raise error

    def on_planned(self, plan: Plan) -> None:
        for member in [member for member in self.members if member.name not in plan.nodes]:
            self.members.remove(member)
            self._back_off(member.name, f"node {member.name} has too little memory")
        self.waits_for_memory = True

    def membership_change(self) -> str:
        """Return why the nodes should be selected again, or an empty string."""
        for member in self.members:
            if member.info.is_leaving:
                return f"node {member.name} is leaving"
        for member in self._available():
            if len(self.members) < self._max_nodes:
                return f"node {member.name} joins"
            if member not in self._spares and self._has_later_checkpoint(member):
                return f"node {member.name} is back with a later checkpoint"
        return ""

    async def _count_failure(self, error: RetryableError, members: Sequence[Member]) -> None:
        job = self._job
        job.enter(JobState.WAITING, "checking which nodes are still there")
        lost = {each.node: each for each in await self._registry.find_lost(members)}
        if isinstance(error, NodeLostError):
            lost = {error.node: error} | lost
        if job.totals.steps > self._steps_then:
            self._steps_then, self._deaths, self._unexplained = job.totals.steps, Counter(), 0
        for name, each in lost.items():
            self._deaths[name] += 1
            self.waits_for_memory = True
            is_fatal = self._deaths[name] >= MAX_FAILURES and not isinstance(each, NodeSilentError)
            if self._deaths[name] > 1 and not is_fatal and self._has_others(name):
                self._back_off(name, str(each))
            else:
                job.note(str(each))
            if is_fatal:
                raise failed_too_often(each)
        if not lost:
            self._count_unexplained(error)
        job.totals.recoveries += 1

    def _count_unexplained(self, error: RetryableError) -> None:
        """Count a failure that lost no node. Before the first step it means a wrong set-up."""
        if not self._job.has_trained:
            raise HecopipeError(str(error))
        self._unexplained += 1
        if self._unexplained >= MAX_FAILURES:
            raise failed_too_often(error)
        is_member = error.node in (member.name for member in self.members)
        if self._unexplained > 1 and is_member and self._has_others(error.node):
            self._back_off(error.node, str(error))
        else:
            self._job.note(f"{error}; trying again")

    async def _wait_for_memory(self, need: str) -> None:
        """Take on a spare, or wait until a node joins or memory may have been freed."""
        for name in self._deaths:  # they are needed after all
            self._backoffs.pop(name, None)
        if self._spares and len(self.members) < self._blocks:
            self._max_nodes = len(self.members) + 1
            return
        self._job.enter(JobState.WAITING, f"waiting for another node: {need}")
        known, give_up_at = {*self.members, *self._spares}, time.monotonic() + _MEASURE_AGAIN_S
        while known.issuperset(self._usable()) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_S)

    def _is_dispensable(self, name: str) -> bool:
        """Return whether this node is new to a job that has trained, and others can replace it."""
        is_new = bool(name) and name not in self.proven
        return is_new and self._job.has_trained and self._has_others(name)

    def _back_off(self, name: str, cause: str) -> None:
        wait_s = 2 * self._backoffs[name][1] if name in self._backoffs else _FIRST_BACKOFF_S
        self._backoffs[name] = time.monotonic() + wait_s, wait_s
        self._job.note(f"{cause}; doing without node {name} for {duration(wait_s)}")

    def _has_others(self, name: str) -> bool:
        return any(member.name != name for member in self._available())

    def _available(self) -> list[Member]:
        now, idle = time.monotonic(), self._registry.idle("stage")
        return [m for m in idle if m.name not in self._backoffs or now > self._backoffs[m.name][0]]

    def _usable(self) -> list[Member]:
        return self._available() or self._registry.idle("stage")

    def _has_later_checkpoint(self, member: Member) -> bool:
        catalog, info = self._job.catalog, member.info
        kept = *filter(catalog.keeps, info.checkpoints), *filter(catalog.owns, info.committed)
        return any(name and name.step > self._job.status.step for name in map(Name.parse, kept))
