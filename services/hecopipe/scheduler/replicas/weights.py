"""Opening a plan on a stage, and sending the stage what it lacks of the model."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING

from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.language_model import LanguageModel


@dataclass(frozen=True)
class WeightDistributor:
    """Sends each stage of a plan the model files that it lacks, for its own layers only."""

    group: ReplicaGroup[StageClient]
    model: LanguageModel
    spec: TrainSpec
    plan: Plan
    _: KW_ONLY
    note: Callable[[str], None]
    progress: Callable[[str], None]
    serves: bool = False

    async def open(self, name: str, parts: Sequence[FileRef] = ()) -> None:
        """Open the plan on one node. A broken transfer goes on from the last whole layer."""
        group, node = self.group, self.group.nodes[name]
        addresses = {each.name: each.address for each in group.connected.values()}
        settings = group.plan_id, self.model.reference, self.spec, self.plan, addresses, parts
        call = partial(node.open, *settings, serves=self.serves)
        folder, layers = self.model.folder, self.model.layers
        missing, different = await call()
        if different:
            self.note(f"node {name} has a different {different}; the job's copy is used instead")
        own: list[FileRef] = []
        if any(file.name.endswith(".safetensors") for file in missing):
            own = await asyncio.to_thread(layers.of, self.plan.segments_of(name), self.spec.frozen)
            missing, _ = await call(layers=own)
        paths = {file: (layers.folder if file in own else folder) / file.name for file in missing}
        await node.send_model(group.exchange, paths, self.note, self.progress)
