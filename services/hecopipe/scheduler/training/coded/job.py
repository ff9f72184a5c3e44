"""Running a job of several replicas, each whole on one worker."""

from __future__ import annotations

from functools import partial
from typing import Any

from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.scheduler.checkpointing.restore import find_restore_point
from hecopipe.scheduler.cluster.waiting import wait_for_nodes
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job, StopRequested
from hecopipe.scheduler.state.recorder import MetricsRecorder
from hecopipe.scheduler.training.coded.setup import CodedSetup, remarks
from hecopipe.scheduler.training.coded.sync import GradientCodingSync
from hecopipe.scheduler.training.trainer import Trained, Trainer
from hecopipe.schema.status import JobState


class CodedJob:
    def __init__(
        self, job: Job, setup: CodedSetup, supervisor: Supervisor, compute: ComputeThread
    ) -> None:
        self._job, self._setup, self._supervisor, self._compute = job, setup, supervisor, compute
        self._sync = GradientCodingSync(job, setup, supervisor.endpoint, compute)

    async def run(self) -> Trained:
        from hecopipe.training.snapshot import read_parts

        job, setup, sync, registry = self._job, self._setup, self._sync, self._supervisor.registry
        if manifest := (await find_restore_point(job, setup.workload, [])).manifest:
            tensors = read_parts(job.catalog.checkpoint_store, manifest.files)
            await self._compute.call(lambda: setup.server.restore(tensors))
        n = setup.scheme.n
        idle = await wait_for_nodes(job, registry.grace_s, lambda: registry.idle("worker"), n)
        job.enter(JobState.LOADING, "loading the workers")
        try:
            workers = sync.pool.run(self._supervisor, idle[:n])
            return await run_guarded(self._train(), workers, sync.failure.wait())
        finally:
            await sync.close()

    async def _train(self) -> Trained:
        job, setup, sync, workload = self._job, self._setup, self._sync, self._setup.workload
        for remark in remarks(setup):
            job.note(remark)
        await sync.pool.wait_until_loaded()
        sync.wire_bytes = sync.sent_bytes
        trainer = Trainer(job, workload, MetricsRecorder(job.totals, "weights", sync.damage), sync)
        if not await trainer.run():
            await trainer.save()
            raise sync.pool.error or StopRequested
        export = partial(workload.export_parameter_server, setup.server)
        return Trained(self._summary(trainer), export)

    def _summary(self, trainer: Trainer) -> dict[str, Any]:
        sync, totals, usage = self._sync, self._job.totals, self._sync.usage.latest
        held = {each.node: each.partitions for each in sync.pool.holdings()}
        return trainer.summary(self._setup.spec) | {
            "wire_bytes": totals.wire_bytes + sync.sent_bytes - sync.wire_bytes,
            "staleness_max": totals.staleness_max,
            "staleness_mean": totals.staleness_sum / totals.steps_run,
            "labels": self._setup.workload.dataset.labels,
            "workers": [
                {
                    "node": name,
                    "partitions": held.get(name, ()),
                    "gradients": sum(u.gradients for each, u in usage.items() if each.name == name),
                    "straggled_steps": totals.straggled_steps.get(name, 0),
                    "busy_share": trainer.recorder.busy_share(name),
                }
                for name in dict.fromkeys((*held, *(replica.name for replica in usage)))
            ],
        }
