"""Running a job of several replicas, each of them one node or a pipeline."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, cast

from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.scheduler.checkpointing.best import fetch_best_weights
from hecopipe.scheduler.checkpointing.restore import find_restore_point
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.cluster.waiting import wait_for_nodes
from hecopipe.scheduler.replicas.replacement import role_in_worker
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job, StopRequested
from hecopipe.scheduler.state.recorder import MetricsRecorder
from hecopipe.scheduler.training.coded.server_sync import ServerSync
from hecopipe.scheduler.training.trainer import Trained, Trainer
from hecopipe.schema.status import HeldPartitions, JobState

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload


class WorkerJob:
    def __init__(
        self, job: Job, sync: ServerSync, supervisor: Supervisor, compute: ComputeThread
    ) -> None:
        self._job, self._supervisor, self._compute = job, supervisor, compute
        self._sync, self._setup = sync, sync.setup

    async def run(self) -> Trained:
        from hecopipe.training.snapshot import read_parts

        job, setup, sync, registry = self._job, self._setup, self._sync, self._supervisor.registry
        if parts := (await find_restore_point(job, setup.workload, [])).parts:
            tensors = read_parts(job.catalog.checkpoint_store, [part.file for part in parts])
            await self._compute.call(lambda: setup.server.restore(tensors))
        size, role = setup.spec.wanted_stages or 1, role_in_worker(setup.spec)
        wanted = (setup.spec.workers or 1) * size
        order = {name: place for place, name in enumerate(job.totals.favourites)}

        def idle() -> list[Member]:
            return sorted(registry.idle(role), key=lambda each: order.get(each.name, len(order)))

        nodes = (await wait_for_nodes(job, registry.grace_s, idle, wanted, at_least=size))[:wanted]
        groups = [nodes[start : start + size] for start in range(0, len(nodes) - size + 1, size)]
        job.enter(JobState.LOADING, "loading the workers")
        try:
            workers = sync.run_workers(groups)
            return await run_guarded(self._train(), workers, sync.failure.wait())
        finally:
            await sync.close()

    async def _train(self) -> Trained:
        job, setup, sync, workload = self._job, self._setup, self._sync, self._setup.workload
        for remark in setup.remarks():
            job.note(remark)
        await sync.wait_until_loaded()
        sync.wire_bytes = sync.sent_bytes
        trainer = Trainer(job, workload, MetricsRecorder(job.totals, "weights", sync.damage), sync)
        if not await trainer.run():
            await trainer.save()
            raise sync.error or StopRequested
        export = partial(workload.export_parameter_server, setup.server)
        if best := await fetch_best_weights(job, workload, None):
            export = partial(cast("TextWorkload", workload).export_file, best)
        return Trained(self._summary(trainer, exports_best=bool(best)), export)

    def _summary(self, trainer: Trainer, *, exports_best: bool) -> dict[str, Any]:
        sync, totals, usage = self._sync, self._job.totals, list(self._sync.usage_by_node())
        held = {each.node: each for each in sync.holdings()}
        held |= {name: HeldPartitions(name, ()) for name, _ in usage if name not in held}
        return trainer.summary(self._setup.spec, exports_best=exports_best) | {
            "wire_bytes": totals.wire_bytes + sync.sent_bytes - sync.wire_bytes,
            "staleness_max": totals.staleness_max,
            "staleness_mean": totals.staleness_sum / totals.steps_run,
            "labels": self._setup.workload.dataset.labels,
            "workers": [
                {
                    "node": name,
                    "partitions": each.partitions,
                    "layers": each.layers,
                    "replica": each.replica,
                    "gradients": sum(u.gradients for node, u in usage if node == name),
                    "straggled_steps": totals.straggled_steps.get(name, 0),
                    "busy_share": trainer.recorder.busy_share(name),
                }
                for name, each in held.items()
            ],
        }
