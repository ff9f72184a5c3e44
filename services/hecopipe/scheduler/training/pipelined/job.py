"""Running a job of one replica in several stages. Each of its plans starts from a checkpoint."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from hecopipe.core.errors import HecopipeError
from hecopipe.scheduler.adaptation.guard import pipeline_damage
from hecopipe.scheduler.checkpointing.best import copy_best_checkpoint, fetch_best_weights
from hecopipe.scheduler.checkpointing.restore import find_restore_point
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.planner.revision import Drift, MoveDecision
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.rollback import RollbackPolicy
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import MetricsRecorder
from hecopipe.scheduler.training.pipelined.loading import StageLoader
from hecopipe.scheduler.training.pipelined.sync import PipelineSync
from hecopipe.scheduler.training.trainer import Trained, Trainer
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import MAX_BITS
from hecopipe.schema.status import JobState, duration
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload

# Before a job stops or a node leaves, the checkpoint is backed up if that takes no longer.
_QUICK_COPY_S = 20.0


class PipelineJob:
    def __init__(
        self, job: Job, workload: TextWorkload, planning: Planning, supervisor: Supervisor
    ) -> None:
        self._job, self._workload, self._planning = job, workload, planning
        self._supervisor = supervisor
        self._policy = RollbackPolicy(job, supervisor.registry, planning, workload.model.blocks)
        self._recorder = MetricsRecorder(job.totals, "activations", pipeline_damage(workload.spec))
        self._better_plan: Plan | None = None
        self._has_warned = False

    async def run(self) -> Trained:
        return await self._supervisor.run(self._policy, StageClient, self._run_on)

    async def _run_on(self, group: ReplicaGroup[StageClient]) -> Trained | None:
        """Train on these nodes. Return None once a checkpoint is saved for the next plan."""
        job = self._job
        sync, loader = await self._deploy(group)
        trainer = Trainer(job, self._workload, self._recorder, sync)
        # A failure that keeps coming back at the same step then costs no more work.
        save_at = job.totals.steps if self._policy.is_failing_again else 0
        while not await trainer.run(save_at):
            if change := self._policy.membership_change():
                job.note(f"{change}: planning again")
            if change or job.should_stop.is_set() or await self._finds_better_plan(sync, loader):
                await trainer.save()
                if self._must_pause() and job.cadence.transfer_s < _QUICK_COPY_S:
                    await sync.backup.copy_now()
                if self._workload.keeps_best and job.cadence.transfer_s < _QUICK_COPY_S:
                    await copy_best_checkpoint(
                        job, group
                    )  # its nodes may be left out of the next plan
                job.totals.replans += not job.should_stop.is_set()
                return None
        if job.request.spec.checkpoint_seconds and job.cadence.transfer_s > _QUICK_COPY_S:
            await sync.checkpoints.save_now(sync.snapshot)  # collecting will take a while
        job.enter(JobState.EXPORTING, "collecting the trained weights")
        if best := await fetch_best_weights(job, self._workload, group):
            export = partial(self._workload.export_file, best)
        else:
            export = partial(self._workload.export, loader.plan, await loader.collect())
        return Trained(self._summary(trainer, loader, exports_best=bool(best)), export)

    async def _deploy(self, group: ReplicaGroup[StageClient]) -> tuple[PipelineSync, StageLoader]:
        job, workload, plan = self._job, self._workload, await self._plan(group)
        holders = [m for m in group.members if any(map(job.catalog.owns, m.info.checkpoints))]
        asked = [group.nodes[m.name] for m in dict.fromkeys(self._policy.members + holders)]
        start = await find_restore_point(job, workload, asked)
        job.enter(JobState.LOADING, "loading the stages", plan=plan)
        loader = StageLoader(job, workload, group, plan, start)
        sync = PipelineSync(
            job, workload, group, plan, should_pause=self._should_pause, must_pause=self._must_pause
        )
        stores = FileStore(job.folder / "trained"), job.catalog.checkpoint_store
        group.connect(loader.nodes, workload.spec.carrier, sync.receive, *stores)
        await loader.load()
        group.keep_only(plan.nodes)
        self._policy.proven.update(plan.nodes)
        if workload.spec.adapts:
            if measured := self._planning.measured:
                sync.rates.expect(*measured.link_and_compute_s(plan, MAX_BITS))
            group.cleanup.callback(group.failure.start(sync.rates.run(group.exchange)).cancel)
        sync.backup.rates_mbit = await self._measure_backups(loader.state_bytes)
        if restored := loader.restored():
            sync.backup.offer(restored)
        return sync, loader

    async def _plan(self, group: ReplicaGroup[StageClient]) -> Plan:
        job, members = self._job, self._policy.members
        job.enter(JobState.LOADING, "measuring the nodes and links")
        self._planning.use({member.name: group.nodes[member.name] for member in members}, members)
        plan, self._better_plan = self._better_plan, None
        if plan is None or set(plan.nodes) != {member.name for member in members}:
            is_free = self._policy.waits_for_memory or not job.spec.wanted_stages
            steps_left = self._workload.steps - job.status.step
            plan = await self._planning.plan(job.status.plan, steps_left, may_leave_out=is_free)
        self._workload.use_frozen(self._planning.spec.frozen, job.note)
        self._policy.on_planned(plan)
        return plan

    async def _measure_backups(self, sizes: dict[str, int]) -> dict[str, float]:
        """Work out how long a backup takes, and return each node's uplink rate in Mbit/s."""
        job, rates = self._job, await self._planning.uplinks_mbit(sizes)
        job.cadence.transfer_s = sum(size * 8e-6 / rates[node] for node, size in sizes.items())
        if (cost_s := job.cadence.shortfall_s()) and not self._has_warned:
            self._has_warned = True
            job.note(
                f"a lost node may cost up to {duration(cost_s)} of work: a checkpoint is "
                f"{sum(sizes.values()) / 1e6:,.1f} MB, and its backups get a tenth of the link"
            )
        return rates

    def _should_pause(self, drift: Drift) -> bool:
        has_drifted = self._planning.can_revise and drift.changed
        return bool(self._must_pause() or has_drifted or self._policy.membership_change())

    def _must_pause(self) -> bool:
        is_leaving = any(member.info.is_leaving for member in self._policy.members)
        return is_leaving or self._job.should_stop.is_set()

    async def _finds_better_plan(self, sync: PipelineSync, loader: StageLoader) -> bool:
        job, drift = self._job, sync.drift
        if not (self._planning.can_revise and drift.changed):
            return False
        job.enter(JobState.TRAINING, "measuring the nodes and links again")
        steps_left = self._workload.steps - job.status.step
        try:
            plan, decision = await self._planning.revise(loader.plan, steps_left, loader.load_s)
        except HecopipeError as error:  # measuring takes memory, for one; the plan still works
            plan, decision = loader.plan, MoveDecision(False, f"planning again failed ({error})")
        outcome = "moving to it" if decision.moves else "keeping the current plan"
        changed = " and ".join(sorted(drift.changed))
        job.note(f"the speed of {changed} has changed; {decision.reason}: {outcome}")
        sync.drift = Drift(drift.false_alarms + 1)
        self._better_plan = plan if decision.moves else None
        return decision.moves

    def _summary(
        self, trainer: Trainer, loader: StageLoader, *, exports_best: bool
    ) -> dict[str, Any]:
        spec = self._workload.spec.model_copy(update={"stages": len(loader.stages)})
        time_shares = self._recorder.time_shares
        return trainer.summary(spec, exports_best=exports_best) | {
            "replans": self._job.totals.replans,
            "microbatches": loader.plan.microbatches,
            "slices": loader.plan.slices,
            "staleness": loader.plan.staleness,
            "recompute": loader.plan.recompute,
            "stages": [each | time_shares(each["node"]) for each in loader.stages],
        }
