"""Loading a plan's stages from a checkpoint, and collecting their weights at the end."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hecopipe.core.tasks import gather_or_cancel
from hecopipe.scheduler.checkpointing.manager import Checkpoint
from hecopipe.scheduler.checkpointing.restore import RestorePoint
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.weights import WeightDistributor
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER, size
from hecopipe.storage.files import FileRef

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload


class StageLoader:
    def __init__(
        self,
        job: Job,
        workload: TextWorkload,
        group: ReplicaGroup[StageClient],
        plan: Plan,
        start: RestorePoint,
    ) -> None:
        self._job, self._workload, self._group = job, workload, group
        self.plan, self._start = plan, start
        self._needs = {name: workload.parts_for(plan, name, start.parts) for name in plan.nodes}
        self._moves: dict[tuple[str, str], list[FileRef]] = defaultdict(list)  # from, to
        for name, files in self._needs.items():
            for file in files:
                if (source := start.source_of(file, name, plan.nodes)) != name:
                    self._moves[source, name].append(file)
        sources = (source for source, _ in self._moves if source != SCHEDULER)
        self.nodes = list(dict.fromkeys([*plan.nodes, *sources]))
        self.stages: list[dict[str, Any]] = []  # as in summary.json
        self.state_bytes: dict[str, int] = {}
        self.load_s = 0.0  # without sending the model, which the nodes then keep

    async def load(self) -> None:
        """Send the nodes the layers and the checkpoint's parts that they lack, and load them."""
        job, model, spec = self._job, self._workload.model, self._workload.spec
        weights = WeightDistributor(
            self._group, model, spec, self.plan, note=job.note, progress=self._show_progress
        )
        await gather_or_cancel(weights.open(name, self._needs.get(name, ())) for name in self.nodes)
        if self._moves:
            total = sum(file.size for files in self._moves.values() for file in files)
            self._show_progress(f"moving {size(total)} of the checkpoint")
            await gather_or_cancel(self._move(*ends, files) for ends, files in self._moves.items())
        self.stages = await gather_or_cancel(map(self._load, self.plan.nodes))

    def restored(self) -> Checkpoint | None:
        """Return the checkpoint that was loaded, with each part under one node that now has it."""
        if not (manifest := self._start.manifest):
            return None
        holder = {file: name for name, files in reversed(self._needs.items()) for file in files}
        parts = {n: [p for p in manifest.parts if holder.get(p.file) == n] for n in self._needs}
        return Checkpoint(manifest.name, manifest.step, parts=dict(parts))

    async def collect(self) -> dict[str, Path]:
        """Fetch each node's trained tensors, and return their files."""
        group, names = self._group, self.plan.nodes

        async def fetch(name: str) -> Path:
            return await group.exchange.files.wait(await group.nodes[name].export(group.plan_id))

        return dict(zip(names, await gather_or_cancel(map(fetch, names)), strict=True))

    def _show_progress(self, text: str) -> None:
        self._job.update(detail=text)

    async def _move(self, source: str, target: str, files: list[FileRef]) -> None:
        group = self._group
        if source == SCHEDULER:
            await group.exchange.send_parts(target, files)
        else:
            await group.nodes[source].send_parts(group.plan_id, group.nodes[target], files)

    async def _load(self, name: str) -> dict[str, Any]:
        plan, group, started = self.plan, self._group, time.monotonic()
        loaded = await group.nodes[name].load(group.plan_id)
        weight_bytes, compute = loaded.weight_bytes, loaded.compute
        self.state_bytes[name] = loaded.state_bytes
        self.load_s = max(self.load_s, time.monotonic() - started)
        how = f"{compute} compute{', recomputing' * plan.recompute}"
        self._job.note(f"{name}: {plan.layers_of(name)} ({size(weight_bytes)}, {how})")
        return {
            "node": name,
            "layers": plan.layers_of(name),
            "blocks": sum(each.end - each.start for each in plan.segments_of(name)),
            "in_flight": plan.most_in_flight(plan.segments_of(name)[0]),
            "weight_bytes": weight_bytes,
            "compute": compute,
        }
