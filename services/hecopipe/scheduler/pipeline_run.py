"""A pipeline job on its nodes, from planning to the trained tensors."""

from __future__ import annotations

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hecopipe.data.batches import evaluation_batches, training_batch
from hecopipe.errors import HecopipeError
from hecopipe.files import FileStore
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.model_files import ModelRef
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import SCHEDULER, Failure, Report
from hecopipe.plan import Plan
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler import planner
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.link_watch import watch_links
from hecopipe.scheduler.meter import Meter
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.scheduler.rounds import Batch, Outcome, RoundFeeder
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.tasks import all_of, unless
from hecopipe.spec import TrainSpec
from hecopipe.status import JobState, LinkStats

if TYPE_CHECKING:
    from hecopipe.scheduler.workload import Workload

_CLOSE_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Trained:
    spec: TrainSpec
    plan: Plan
    files: dict[str, Path]
    summary: dict[str, Any]


class PipelineRun:
    def __init__(
        self, job: Job, workload: Workload, members: Sequence[Member], endpoint: Endpoint
    ) -> None:
        self._job, self._workload, self._members = job, workload, members
        spec = job.request.spec
        self._microbatches = spec.microbatches or min(spec.batch_size, 2 * len(members))
        self._spec = spec.model_copy(
            update={
                "seq_len": workload.seq_len,
                "stages": len(members),
                "microbatches": self._microbatches,
            }
        )
        self._epoch = secrets.randbits(48) + 1
        self._addresses = {member.info.name: member.address for member in members}
        self._stages = [
            StageClient(name, endpoint.route(name, address), self._epoch)
            for name, address in self._addresses.items()
        ]
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._feeder: RoundFeeder | None = None
        store = FileStore(job.folder / "trained")
        self._exchange = Exchange(
            endpoint, self._epoch, self._addresses, spec.carrier, store, self._receive, self._fail
        )

    async def run(self, registry: Registry, model: ModelRef, model_folder: Path) -> Trained:
        for member in self._members:
            member.epoch = self._epoch
        try:
            nodes = registry.watch(self._members, self._job.note)
            links = watch_links(self._links_by_sender, self._job.note)
            return await unless(self._run(model, model_folder), nodes, links, self._failure)
        finally:
            self._exchange.close()
            for member in self._members:
                member.epoch = 0
            # A node that this does not reach finds out from its next heartbeat.
            with suppress(HecopipeError, asyncio.TimeoutError):
                closing = all_of(stage.close() for stage in self._stages)
                await asyncio.wait_for(closing, _CLOSE_TIMEOUT_S)

    async def _run(self, model: ModelRef, model_folder: Path) -> Trained:
        job = self._job
        job.enter(JobState.LOADING, "measuring the nodes")
        plan = await self._plan()
        job.enter(JobState.LOADING, "loading the stages", plan=plan)
        stages = await all_of(self._load(each, plan, model, model_folder) for each in self._stages)
        self._feeder = feeder = RoundFeeder(plan, self._microbatches, self._exchange.send)

        loss_before, last_outcome = await self._evaluate(feeder, "before")
        job.enter(JobState.TRAINING, "training")
        meter = await self._train(feeder, last_outcome)
        loss_after, _ = await self._evaluate(feeder, "after")

        job.enter(JobState.EXPORTING, "collecting the trained weights")
        files = await all_of(self._collect(stage) for stage in self._stages)
        summary = meter.summary() | {
            "eval_loss_before": loss_before,
            "eval_loss": loss_after,
            "eval_tokens": len(self._workload.held_out_rows.tokens) - 1,
            "recoveries": 0,
            "steps_redone": 0,
            "model": model.name,
            "stages": [each | {"busy_share": meter.busy_share(each["node"])} for each in stages],
            "spec": self._spec.model_dump(),
        }
        return Trained(self._spec, plan, dict(zip(self._addresses, files, strict=True)), summary)

    async def _plan(self) -> Plan:
        spec, workload = self._spec, self._workload
        values_per_step = spec.batch_size * workload.seq_len * workload.hidden_size
        ring = planner.wants_ring(spec, workload.tied_values, values_per_step)
        split = list(spec.split)
        if len(self._stages) == 1:
            split = [workload.blocks]
        elif not split:
            costs = await all_of(each.measure(workload.config_json, spec) for each in self._stages)
            split = planner.balanced_split(planner.without_noise(costs), workload.blocks, ring=ring)
        return planner.make_plan(dict(zip(self._addresses, split, strict=True)), ring=ring)

    async def _load(
        self, stage: StageClient, plan: Plan, model: ModelRef, model_folder: Path
    ) -> dict[str, Any]:
        missing = await stage.open(model, self._spec, plan, self._addresses)
        self._exchange.connect(stage.name)
        if missing:
            megabytes = sum(file.size for file in missing) / 1e6
            self._job.note(f"sending the model ({megabytes:,.1f} MB) to node {stage.name}")
        for file in missing:
            await self._exchange.send_file(stage.name, model_folder / file.name, file)
        weight_bytes, compute = await stage.load()
        layers = plan.layers_of(stage.name)
        self._job.note(f"{stage.name}: {layers} ({weight_bytes / 1e6:,.0f} MB, {compute} compute)")
        return {
            "node": stage.name,
            "layers": layers,
            "blocks": sum(each.end - each.start for each in plan.segments_of(stage.name)),
            "weight_bytes": weight_bytes,
            "compute": compute,
        }

    async def _evaluate(self, feeder: RoundFeeder, when: str) -> tuple[float, Outcome]:
        self._job.enter(JobState.EVALUATING, f"measuring held-out loss {when} training")
        batches = evaluation_batches(self._workload.held_out_rows, self._spec.batch_size)
        loss_sum, tokens = 0.0, 0
        async for outcome in feeder.run(map(Batch, batches)):
            loss_sum += outcome.loss_sum
            tokens += outcome.round.target_tokens
        if not math.isfinite(loss_sum):
            raise HecopipeError(
                f"the held-out loss {when} training is {loss_sum}; nothing is saved"
            )
        self._job.note(f"held-out loss {when} training: {loss_sum / tokens:.4f}")
        return loss_sum / tokens, outcome

    async def _train(self, feeder: RoundFeeder, before: Outcome) -> Meter:
        spec, workload = self._spec, self._workload

        def batch(step: int) -> Batch:
            rows = training_batch(workload.train_rows, spec.batch_size, spec.seed, step)
            lr = learning_rate(step, workload.steps, spec.peak_lr, spec.warmup_steps)
            return Batch(rows, step, lr)

        meter = Meter(before, time.monotonic(), self._exchange.wire_bytes)
        async for outcome in feeder.run(map(batch, range(1, workload.steps + 1))):
            step = meter.add(outcome, time.monotonic(), self._exchange.wire_bytes)
            if not math.isfinite(step.loss + step.grad_norm):
                raise HecopipeError(
                    f"training diverged at step {step.step} (loss {step.loss:.3g}, gradient norm "
                    f"{step.grad_norm:.3g}): try a lower --lr"
                )
            self._job.record(step)
        return meter

    async def _collect(self, stage: StageClient) -> Path:
        return await self._exchange.files.wait(await stage.export())

    def _links_by_sender(self) -> dict[str, Sequence[LinkStats]]:
        infos = (member.info for member in self._members if member.info.epoch == self._epoch)
        return {SCHEDULER: self._exchange.stats(), **{info.name: info.links for info in infos}}

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        if isinstance(body, Report) and self._feeder:
            self._feeder.accept(sender, body)
        elif isinstance(body, Failure):
            self._fail(HecopipeError(f"node {sender} failed: {body.reason}"))
        release()

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)
