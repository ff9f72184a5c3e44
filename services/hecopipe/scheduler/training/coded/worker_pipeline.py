"""One worker's pipeline: planning it, loading it, and sending it step requests and weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from hecopipe.core.tasks import gather_or_cancel
from hecopipe.core.threads import ComputeThread
from hecopipe.data.rows import TokenSequence
from hecopipe.gradcode.messages import (
    Cancellation,
    Spans,
    StageParts,
    StageResult,
    StageTask,
    SyncTask,
    Usage,
    WeightUpdate,
)
from hecopipe.pipeline.messages import CodecStats, QueueReport, StepReport, StepRequest
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.weights import WeightDistributor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.state.totals import Totals
from hecopipe.scheduler.training.coded.setup import WorkerSetup
from hecopipe.scheduler.training.pipelined.rate_controller import RateController
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome, StepFeeder
from hecopipe.scheduler.training.strategy import Step
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import MAX_BITS
from hecopipe.schema.status import SCHEDULER, size
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload
    from hecopipe.training.updates.parameter_server import WeightVersion


class WorkerPipeline:
    """Each stage gets the weights of its own layers, and sends a vector for those alone.

    Those are matched by the tensors' names, so a job's workers may be cut differently.
    """

    plan: Plan  # set by `load`

    def __init__(
        self,
        job: Job,
        setup: WorkerSetup,
        compute: ComputeThread,
        group: ReplicaGroup[StageClient],
        on_result: Callable[[], None],
    ) -> None:
        self._job, self._setup, self._compute, self._group = job, setup, compute, group
        self.workload, self._on_result = cast("TextWorkload", setup.workload), on_result
        self.version: WeightVersion | None = None  # the last that was sent, if that is known
        self.usage: dict[str, Usage] = {}  # by node, as are the next three
        self._spans: dict[str, Spans] = {}
        self._updates: dict[str, WeightUpdate] = {}
        self._results: dict[str, StageResult] = {}
        self._task: StageTask | SyncTask | None = None
        self._task_index = -1
        self._links: Links = {}
        self.coded: list[CodecStats] = []  # between the stages, until someone takes them

    async def load(self, earlier: dict[str, Plan]) -> str:
        """Load the stages, and describe them. `earlier` has each of the job's nodes' last plan."""
        job, group, spec = self._job, self._group, self._setup.tolerance_share
        plan, model = await self._make_plan(earlier), self.workload.model
        files = FileStore(job.folder / "received")
        group.connect(plan.nodes, spec.carrier, self._receive, files, patience_s=spec.patience_s)
        weights = WeightDistributor(
            group, model, spec, plan, note=job.note, progress=lambda _: None
        )
        await gather_or_cancel(map(weights.open, plan.nodes))
        stages = await gather_or_cancel(group.nodes[n].load(group.plan_id) for n in plan.nodes)
        loaded, server = dict(zip(plan.nodes, stages, strict=True)), self._setup.server
        for node in plan.nodes:
            holds = partial(model.structure.holds, plan.segments_of(node))
            self._spans[node] = server.spans_of(holds)
        version = server.version

        def has_version() -> bool:
            return all(loaded[n].checksum == version.checksum_of(s) for n, s in self._spans.items())

        self.version = version if await self._compute.call(has_version) else None
        places = (f"{n}: {plan.layers_of(n)}, {size(loaded[n].weight_bytes)}" for n in loaded)
        return "; ".join(places)

    async def adapt(self) -> None:
        """Keep advising the stages on the precision between them."""
        if self._setup.spec.adapts:
            await self._rates.run(self._group.exchange)

    async def prepare_update(self, new: WeightVersion) -> int:
        """Encode the move to these weights, which the next task must carry. Return its bytes."""
        if new is (old := self.version):
            return 0
        self._updates = await self._compute.call(
            lambda: {node: new.update_from(old, each) for node, each in self._spans.items() if each}
        )
        self.version = new
        return sum(len(piece) for each in self._updates.values() for piece in each.pieces)

    def start(
        self, step: Step, rows: Sequence[TokenSequence], task: StageTask | SyncTask | None = None
    ) -> StepRequest:
        """Send a step request. A task's `round` and `update` are filled in for each stage."""
        self._task = task
        request = self._feeder.start(step, rows)
        if task:
            self._task_index, self._results = request.index, {}
        return request

    async def finish(self, request: StepRequest) -> Outcome:
        outcome = await self._feeder.finish(request)
        self._links, is_step = outcome.links, request.trains and not outcome.is_cancelled
        for node, report in outcome.reports.items():
            usage = self.usage.get(node, Usage())
            self.usage[node] = Usage(
                usage.wire_bytes + report.wire_bytes,
                usage.compute_s + report.compute_s * request.trains,
                usage.gradients + is_step,
            )
            self.coded += report.coded
        if is_step and request.microbatches:
            self._rates.on_step(outcome)
        return outcome

    def results(self) -> StageParts:
        """Return every stage's result for the latest task, or nothing until all have come."""
        if self._results.keys() != self._spans.keys():
            return ()
        return tuple((spans, self._results[node]) for node, spans in self._spans.items())

    def cancel(self) -> None:
        for node in self.plan.nodes:
            self._group.exchange.send(node, Cancellation(self._task_index))

    def fail(self, error: Exception) -> None:
        self._group.failure.set(error)

    def links(self) -> Links:
        down = {(SCHEDULER, each.peer): each for each in self._group.exchange.stats()}
        return down | dict(self._links) if self._links else {}

    @property
    def empty_rtt_s(self) -> float:
        return max(self._group.exchange.connect(node).empty_rtt_s for node in self.plan.nodes)

    async def _make_plan(self, earlier: dict[str, Plan]) -> Plan:
        """Stay near the plan that most of these nodes had, since they have its layers."""
        group, workload, spec = self._group, self.workload, self._setup.tolerance_share
        own, fill = spec.of_one_replica(), workload.mean_row / workload.seq_len
        planning = Planning(
            workload.model, own, Totals(), fill, takes_local_steps=bool(spec.local_steps)
        )
        planning.use(group.nodes, group.members)
        plans = Counter(earlier[name] for name in group.nodes if name in earlier)
        last = max(plans, key=plans.__getitem__, default=None)
        steps_left = workload.steps - self._job.status.step
        self.plan = plan = await planning.plan(last, steps_left, may_leave_out=False)
        earlier.update(dict.fromkeys(plan.nodes, plan))
        self._feeder = StepFeeder(plan, spec, self._send)
        values = own.batch_size * workload.seq_len * workload.model.weights.width
        self._rates = RateController(plan, spec, values, Totals(), 0)
        if planning.measured:
            self._rates.expect(*planning.measured.link_and_compute_s(plan, MAX_BITS))
        return plan

    def _send(self, node: str, request: StepRequest) -> None:
        exchange, task = self._group.exchange, self._task
        if isinstance(task, StageTask):
            exchange.connect(node).set_channel_full(task.channel_is_full)
        if task:
            update = self._updates.pop(node, None)
            exchange.send(node, replace(task, round=request.index, update=update))
        if not isinstance(task, SyncTask):  # which stands for its empty request
            exchange.send(node, request)

    def _receive(self, sender: str, body: Body) -> None:
        if isinstance(body, StepReport):
            self._feeder.accept(sender, body)
        elif isinstance(body, QueueReport):
            self._rates.on_queue_report(body)
        elif isinstance(body, StageResult) and body.round == self._task_index:
            self._results[sender] = body
            self._on_result()
