"""A pipeline job: one plan after another, each from the furthest checkpoint that is whole."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hecopipe.errors import HecopipeError, SetbackError
from hecopipe.link.endpoint import Endpoint
from hecopipe.model_files import ModelRef
from hecopipe.plan import Plan
from hecopipe.scheduler.epoch import Epoch
from hecopipe.scheduler.history import History, Trained
from hecopipe.scheduler.job import Job, StopRequested
from hecopipe.scheduler.keeping.origin import find_origin
from hecopipe.scheduler.lease import Lease
from hecopipe.scheduler.link_watch import watch_links
from hecopipe.scheduler.meter import Meter
from hecopipe.scheduler.pipeline_steps import PipelineSteps
from hecopipe.scheduler.planner.revision import Drift, Verdict
from hecopipe.scheduler.planner.search import NoRoomError
from hecopipe.scheduler.planning import Planning
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.scheduler.roster import Roster
from hecopipe.scheduler.tasks import Alarm, unless
from hecopipe.status import SCHEDULER, JobState, LinkStats, duration

if TYPE_CHECKING:
    from hecopipe.scheduler.text_workload import TextWorkload

# Before a job stops or a node leaves, the checkpoint is copied here if that takes no longer.
_QUICK_COPY_S = 20.0


class PipelineRun:
    def __init__(
        self,
        job: Job,
        workload: TextWorkload,
        model: ModelRef,
        planning: Planning,
        registry: Registry,
        endpoint: Endpoint,
    ) -> None:
        self._job, self._workload, self._model = job, workload, model
        self._registry, self._endpoint = registry, endpoint
        self._roster = Roster(job, registry, workload.model.blocks)
        self._planning = planning
        self._meter, self._history = Meter(job.totals, "activations"), History(job, workload)
        self._steps = PipelineSteps(job, workload, self._meter, self._history)
        self._epoch: Epoch | None = None
        self._watched: list[Member] = []
        self._better_plan: Plan | None = None
        self._has_warned = False

    async def run(self) -> Trained:
        job, roster = self._job, self._roster
        while not job.should_stop.is_set():
            await roster.muster()
            try:
                if trained := await self._run_on_members():
                    return trained
                job.totals.replans += not job.should_stop.is_set()
            except SetbackError as error:
                if not job.should_stop.is_set():
                    await roster.recover(error, self._watched)
                    self._planning.doubt(error.node)
            except NoRoomError as error:
                if not roster.has_had_room:
                    raise
                await roster.wait_for_room(error.need)
                self._planning.doubt_memory()
            except HecopipeError as error:
                if not roster.does_without(error):
                    raise
        raise StopRequested

    async def _run_on_members(self) -> Trained | None:
        """None if it has saved a checkpoint for the next plan."""
        failure, note, roster = Alarm(), self._job.note, self._roster
        # Spares are held for just as long as they may have parts to give.
        lease = Lease(roster.members + roster.spares, self._registry, self._endpoint)
        self._watched = lease.members
        try:
            nodes = self._registry.watch(lease.members, note)
            links = watch_links(self._links_by_sender, note)
            return await unless(self._work(lease, failure), nodes, links, failure.wait())
        finally:
            epoch, self._epoch = self._epoch, None
            if epoch:
                epoch.close()
            await lease.end(epoch.nodes if epoch else ())

    async def _work(self, lease: Lease, failure: Alarm) -> Trained | None:
        job, steps = self._job, self._steps
        epoch = await self._deploy(lease, failure)
        steps.begin(epoch, saves_progress=self._roster.is_failing_again)
        while not await steps.run(epoch, self._should_pause, self._must_save):
            change = self._roster.change()
            if change:
                job.note(f"{change}: planning again")
            if change or job.should_stop.is_set() or await self._finds_better_plan(epoch):
                await self._save(epoch)
                return None
        if job.request.spec.checkpoint_seconds and job.cadence.air_s > _QUICK_COPY_S:
            await epoch.save()  # collecting will take a while
        job.enter(JobState.EXPORTING, "collecting the trained weights")
        export = partial(self._workload.export, epoch.plan, await epoch.collect())
        return Trained(self._summary(epoch), export)

    async def _deploy(self, lease: Lease, failure: Alarm) -> Epoch:
        job, members, nodes = self._job, self._roster.members, lease.nodes
        job.enter(JobState.LOADING, "measuring the nodes and links")
        self._planning.use({member.name: nodes[member.name] for member in members}, members)
        plan, self._better_plan = self._better_plan, None
        if plan is None or set(plan.nodes) != {member.name for member in members}:
            is_free = self._roster.has_had_room or not job.spec.wanted_stages
            steps_left = self._workload.steps - job.status.step
            plan = await self._planning.plan(job.status.plan, steps_left, may_leave_out=is_free)
        self._roster.keep_to(plan)
        holders = [m for m in self._watched if any(map(job.catalog.owns, m.info.checkpoints))]
        asked = [nodes[member.name] for member in dict.fromkeys(members + holders)]
        origin = await find_origin(job, self._workload, asked)
        job.enter(JobState.LOADING, "loading the stages", plan=plan)
        epoch = self._epoch = Epoch(
            lease.epoch, job, self._workload, plan, origin, nodes, self._endpoint, failure
        )
        lease.keep_only(epoch.nodes)
        await epoch.load(self._model)
        lease.keep_only(plan.nodes)
        self._roster.on_loaded()
        await self._prepare_copies(epoch)
        epoch.keeper.adopt(origin, epoch.needs)
        return epoch

    async def _prepare_copies(self, epoch: Epoch) -> None:
        job, sizes = self._job, epoch.state_bytes
        rates = epoch.keeper.rates_mbit = await self._planning.uplinks_mbit(sizes)
        job.cadence.air_s = sum(size * 8e-6 / rates[node] for node, size in sizes.items())
        if (cost_s := job.cadence.shortfall_s()) and not self._has_warned:
            self._has_warned = True
            job.note(
                f"a lost node may cost up to {duration(cost_s)} of work: a checkpoint is "
                f"{sum(sizes.values()) / 1e6:,.1f} MB, and copies of it get a tenth of the link"
            )

    def _should_pause(self) -> bool:
        has_drifted = self._planning.can_revise and self._steps.drift.changed
        return bool(self._job.should_stop.is_set() or has_drifted or self._roster.change())

    def _must_save(self) -> bool:
        is_leaving = any(member.info.is_leaving for member in self._roster.members)
        return is_leaving or self._job.should_stop.is_set()

    async def _save(self, epoch: Epoch) -> None:
        job = self._job
        job.enter(JobState.TRAINING, f"saving a checkpoint of step {job.status.step}")
        await epoch.save()
        if self._must_save() and job.cadence.air_s < _QUICK_COPY_S:
            await epoch.keeper.copy_now()

    async def _finds_better_plan(self, epoch: Epoch) -> bool:
        job, drift = self._job, self._steps.drift
        if not (self._planning.can_revise and drift.changed):
            return False
        job.enter(JobState.TRAINING, "measuring the nodes and links again")
        steps_left = self._workload.steps - job.status.step
        try:
            plan, verdict = await self._planning.revise(epoch.plan, steps_left, epoch.load_s)
        except HecopipeError as error:  # measuring takes memory, for one; the plan still works
            plan, verdict = epoch.plan, Verdict(False, f"planning again failed ({error})")
        outcome = "moving to it" if verdict.moves else "keeping this one"
        changed = " and ".join(sorted(drift.changed))
        job.note(f"the speed of {changed} has changed; {verdict.reason}: {outcome}")
        self._steps.drift = Drift(drift.false_alarms + 1)
        self._better_plan = plan if verdict.moves else None
        return verdict.moves

    def _summary(self, epoch: Epoch) -> dict[str, Any]:
        meter = self._meter
        spec = self._workload.spec.model_copy(update={"stages": len(epoch.stages)})
        plan = {
            "replans": self._job.totals.replans,
            "microbatches": epoch.plan.microbatches,
            "recompute": epoch.plan.recompute,
            "stages": [s | {"busy_share": meter.busy_share(s["node"])} for s in epoch.stages],
        }
        return meter.summary() | self._history.summary(spec) | plan

    def _links_by_sender(self) -> dict[str, Sequence[LinkStats]]:
        infos = (member.info for member in self._watched if member.info.epoch == member.epoch)
        own = self._epoch.exchange.stats() if self._epoch else ()
        return {SCHEDULER: own, **{info.name: info.links for info in infos}}
