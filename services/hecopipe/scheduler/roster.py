"""Which nodes a job runs on: at its start, after a setback, and when others come and go."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from hecopipe.checkpoint.manifest import Name
from hecopipe.errors import HecopipeError, SetbackError
from hecopipe.plan import Plan
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.registry import Member, NodeLostError, Registry
from hecopipe.status import JobState, duration

_POLL_S = 0.1
MOST_DEATHS = 5
_FIRST_REST_S = 120.0
_MEASURE_AGAIN_S = 60.0


def failed_too_often(last: Exception) -> HecopipeError:
    hint = ". Is it out of memory?" * isinstance(last, NodeLostError)
    return HecopipeError(
        f"{last}: that is {MOST_DEATHS} times since the job last gained a step{hint}"
    )


async def gather_nodes(
    job: Job, grace_s: float, idle: Callable[[], list[Member]], least: int
) -> list[Member]:
    """One that has trained, or chose their number itself, takes fewer after the grace period."""
    give_up_at = math.inf
    while len(found := idle()) < least and not (found and time.monotonic() > give_up_at):
        text = f"waiting for nodes: {len(found)} of {least} are here"
        if found and (job.has_trained or job.totals.layout):
            give_up_at = min(give_up_at, time.monotonic() + grace_s)
            text += f", which will do after {grace_s:.0f} s"
        job.enter(JobState.WAITING, text)
        await asyncio.sleep(_POLL_S)
    return found


class Roster:
    """A pipeline's."""

    def __init__(self, job: Job, registry: Registry, blocks: int) -> None:
        self._job, self._registry = job, registry
        wanted, last_plan = job.spec.wanted_stages, job.status.plan
        self._least = wanted or (len(last_plan.nodes) if last_plan else 1)
        self._most, self._blocks = wanted or blocks, blocks
        self.members: list[Member] = []
        self.spares: list[Member] = []
        self._steps_then = job.totals.steps
        self._proven = set(last_plan.nodes if last_plan and job.has_trained else ())
        self.has_had_room = job.has_trained  # or has lost a node; then it waits for room
        # Since the job last gained a step: by node, and those that no lost node explains.
        self._deaths: Counter[str] = Counter()
        self._mysteries = 0
        self._rests: dict[str, tuple[float, float]] = {}  # until when, and for how long

    @property
    def is_failing_again(self) -> bool:
        """Whether the job has failed more than once since it last gained a step."""
        failures = self._mysteries + max(self._deaths.values(), default=0)
        return failures > 1 and self._job.totals.steps == self._steps_then

    async def muster(self) -> None:
        """Those that it has had come first, since they have their parts of the checkpoint."""
        await self._registry.call_roll([m for m in self.members if m.state == "silent"])
        able = await gather_nodes(self._job, self._registry.grace_s, self._able, self._least)
        plan = self._job.status.plan
        known = plan.nodes if plan else self._job.totals.favourites
        chosen = sorted(able, key=lambda member: member.name not in known)[: self._most]
        self.members = [member for member in able if member in chosen]
        self.spares = [member for member in able if member not in chosen]
        self._least = 1

    def keep_to(self, plan: Plan) -> None:
        for member in [member for member in self.members if member.name not in plan.nodes]:
            self.members.remove(member)
            self._rest(member.name, f"node {member.name} has too little memory")
        self.has_had_room = True

    def on_loaded(self) -> None:
        self._proven.update(member.name for member in self.members)

    def does_without(self, error: HecopipeError) -> bool:
        """A newcomer's failure does not end a job that has been doing well."""
        is_new = error.node not in self._proven and self._has_others(error.node)
        if is_excused := bool(error.node and is_new and self._job.has_trained):
            self._rest(error.node, str(error))
        return is_excused

    def change(self) -> str:
        """Why the nodes should be chosen again, if they should."""
        for member in self.members:
            if member.info.is_leaving:
                return f"node {member.name} is leaving"
        for member in filter(self._has_rested, self._registry.idle("stage")):
            if len(self.members) < self._most:
                return f"node {member.name} joins"
            if member not in self.spares and self._has_further_checkpoint(member):
                return f"node {member.name} is back with a later checkpoint"
        return ""

    async def recover(self, error: SetbackError, involved: Sequence[Member]) -> None:
        """Finds out who is gone. Raises if trying again is hopeless."""
        job = self._job
        job.enter(JobState.WAITING, "checking which nodes are still there")
        lost = {each.node: each for each in await self._registry.call_roll(involved)}
        if isinstance(error, NodeLostError):
            lost = {error.node: error} | lost
        if job.totals.steps > self._steps_then:
            self._steps_then, self._deaths, self._mysteries = job.totals.steps, Counter(), 0
        for name, each in lost.items():
            self._deaths[name] += 1
            self.has_had_room = True
            if 1 < self._deaths[name] < MOST_DEATHS and self._has_others(name):
                self._rest(name, str(each))
            else:
                job.note(str(each))
            if self._deaths[name] >= MOST_DEATHS:
                raise failed_too_often(each)
        if not lost:
            self._suspect(error)
        job.totals.recoveries += 1

    async def wait_for_room(self, need: str) -> None:
        """Takes on a spare, or waits until a node comes or memory may have been freed."""
        for name in self._deaths:  # they are needed after all
            self._rests.pop(name, None)
        if self.spares and len(self.members) < self._blocks:
            self._most = len(self.members) + 1
            return
        self._job.enter(JobState.WAITING, f"waiting for another node: {need}")
        known, give_up_at = {*self.members, *self.spares}, time.monotonic() + _MEASURE_AGAIN_S
        while known.issuperset(self._able()) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_S)

    def _suspect(self, error: SetbackError) -> None:
        """All answer, and yet they do not reach each other. At the start that is a wrong set-up."""
        if not self._job.has_trained:
            raise HecopipeError(str(error))
        self._mysteries += 1
        if self._mysteries >= MOST_DEATHS:
            raise failed_too_often(error)
        is_member = error.node in (member.name for member in self.members)
        if self._mysteries > 1 and is_member and self._has_others(error.node):
            self._rest(error.node, str(error))
        else:
            self._job.note(f"{error}; trying again")

    def _rest(self, name: str, cause: str) -> None:
        rest_s = 2 * self._rests[name][1] if name in self._rests else _FIRST_REST_S
        self._rests[name] = time.monotonic() + rest_s, rest_s
        self._job.note(f"{cause}; doing without node {name} for {duration(rest_s)}")

    def _has_others(self, name: str) -> bool:
        return any(m.name != name and self._has_rested(m) for m in self._registry.idle("stage"))

    def _able(self) -> list[Member]:
        idle = self._registry.idle("stage")
        return list(filter(self._has_rested, idle)) or idle

    def _has_rested(self, member: Member) -> bool:
        return member.name not in self._rests or time.monotonic() > self._rests[member.name][0]

    def _has_further_checkpoint(self, member: Member) -> bool:
        catalog, info = self._job.catalog, member.info
        kept = *filter(catalog.keeps, info.checkpoints), *filter(catalog.owns, info.committed)
        return any(name and name.step > self._job.status.step for name in map(Name.parse, kept))
