"""One plan on its nodes: loading it, running rounds on it, and taking the result off it."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hecopipe.files import FileRef, FileStore
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.model_files import ModelRef
from hecopipe.pipeline.messages import Failure, Pulse, Report, Saved
from hecopipe.plan import Plan
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.adviser import Adviser
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.keeping.origin import Origin
from hecopipe.scheduler.keeping.stage_keeper import StageKeeper
from hecopipe.scheduler.rounds import Batch, RoundFeeder
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.supply import Supply
from hecopipe.scheduler.tasks import Alarm, all_of
from hecopipe.status import SCHEDULER, size

if TYPE_CHECKING:
    from hecopipe.scheduler.text_workload import TextWorkload


class Epoch:
    """`nodes` are those of the plan, and any others that may give parts of `origin`."""

    def __init__(
        self,
        number: int,
        job: Job,
        workload: TextWorkload,
        plan: Plan,
        origin: Origin,
        nodes: Mapping[str, StageClient],
        endpoint: Endpoint,
        failure: Alarm,
    ) -> None:
        self.number, self.plan = number, plan
        self._job, self._workload, self._failure = job, workload, failure
        self._spec = workload.spec
        self._stages = {name: nodes[name] for name in plan.nodes}
        self.needs = {name: workload.parts_for(plan, name, origin.parts) for name in plan.nodes}
        self._moves: dict[tuple[str, str], list[FileRef]] = defaultdict(list)  # by giver and heir
        for heir, files in self.needs.items():
            for file in files:
                if (giver := origin.giver(file, heir, plan.nodes)) != heir:
                    self._moves[giver, heir].append(file)
        givers = {giver: nodes[giver] for giver, _ in self._moves if giver != SCHEDULER}
        self.nodes = self._stages | givers
        self._addresses = {name: node.address for name, node in self.nodes.items()}
        self.exchange = Exchange(
            endpoint,
            number,
            self._addresses,
            self._spec.carrier,
            FileStore(job.folder / "trained"),
            job.catalog.vault,
            self._receive,
            failure.ring,
        )
        values_per_step = self._spec.batch_size * workload.seq_len * workload.model.weights.width
        self.feeder = RoundFeeder(plan, self.exchange.send)
        self.adviser = Adviser(plan, self._spec, values_per_step, self.exchange.send)
        self.keeper = StageKeeper(job, number, self._stages, self.exchange.parts, failure)
        self.stages: list[dict[str, Any]] = []  # as in summary.json
        self.state_bytes: dict[str, int] = {}
        self.load_s = 0.0  # without sending the model, which the nodes then keep
        self._advising: asyncio.Task[Any] | None = None

    async def load(self, model: ModelRef) -> None:
        job, what = self._job, (self.number, model, self._workload.model, self._spec, self.plan)
        supply = Supply(
            *what, self._addresses, self.exchange, job.note, lambda text: job.update(detail=text)
        )
        await all_of(supply.open(node, self.needs.get(n, ())) for n, node in self.nodes.items())
        if self._moves:
            total = sum(file.size for files in self._moves.values() for file in files)
            self._job.update(detail=f"moving {size(total)} of the checkpoint")
            await all_of(self._move(*ends, files) for ends, files in self._moves.items())
        self.stages = await all_of(map(self._load, self._stages.values()))
        if self._spec.adapts:
            self._advising = asyncio.create_task(self.adviser.run())

    async def save(self) -> None:
        """The step just done. The pipeline must be empty."""
        await self.keeper.finish_saving()
        if self._job.cadence.checkpoint_step < (step := self._job.status.step):
            name = self.keeper.begin(step, is_final=True)
            async for _ in self.feeder.run([Batch((), checkpoint=name)]):
                await self.keeper.finish_saving()

    async def collect(self) -> dict[str, Path]:
        """Each node's trained tensors."""

        async def of(stage: StageClient) -> Path:
            return await self.exchange.files.wait(await stage.export(self.number))

        return dict(zip(self._stages, await all_of(map(of, self._stages.values())), strict=True))

    def close(self) -> None:
        """The scheduler's end only: nodes leave when told, or when they join the next."""
        if self._advising:
            self._advising.cancel()
        self.keeper.close()
        self.exchange.close()

    async def _move(self, giver: str, heir: str, files: list[FileRef]) -> None:
        if giver == SCHEDULER:
            await self.exchange.send_parts(heir, files)
        else:
            await self.nodes[giver].send_parts(self.number, self.nodes[heir], files)

    async def _load(self, stage: StageClient) -> dict[str, Any]:
        plan, started = self.plan, time.monotonic()
        weight_bytes, compute, self.state_bytes[stage.name] = await stage.load(self.number)
        self.load_s = max(self.load_s, time.monotonic() - started)
        layers = plan.layers_of(stage.name)
        how = f"{compute} compute{', recomputing' * plan.recompute}"
        self._job.note(f"{stage.name}: {layers} ({size(weight_bytes)}, {how})")
        return {
            "node": stage.name,
            "layers": layers,
            "blocks": sum(each.end - each.start for each in plan.segments_of(stage.name)),
            "in_flight": min(plan.segments_of(stage.name)[0].in_flight, plan.microbatches),
            "weight_bytes": weight_bytes,
            "compute": compute,
        }

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        if isinstance(body, Report):
            self.feeder.accept(sender, body)
        elif isinstance(body, Pulse):
            self.adviser.on_pulse(body)
        elif isinstance(body, Saved):
            self.keeper.on_saved(sender, body)
        elif isinstance(body, Failure):
            self._failure.ring(body.error(sender))
        release()
