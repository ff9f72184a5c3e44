"""Sending steps to a pipeline's nodes, and collecting each node's report on them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from hecopipe.core.tasks import Notifier
from hecopipe.data.batches import count_targets, split_batch
from hecopipe.data.rows import TokenSequence
from hecopipe.pipeline.messages import STEPS_AHEAD, StepReport, StepRequest
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.strategy import Step
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec

# Step 0 changes no weights: it evaluates its rows, or only saves a checkpoint.
Batch = tuple[Step, Sequence[TokenSequence]]


class Outcome(NamedTuple):
    request: StepRequest
    reports: dict[str, StepReport]  # by node

    @property
    def loss_sum(self) -> float:
        return sum(report.loss_sum for report in self.reports.values())

    @property
    def is_cancelled(self) -> bool:
        return any(report.is_cancelled for report in self.reports.values())

    @property
    def links(self) -> Links:
        return {(node, k.peer): k for node, report in self.reports.items() for k in report.links}


class StepFeeder:
    """Keeps several steps in flight, so that no stage waits for the scheduler."""

    def __init__(
        self, plan: Plan, spec: TrainSpec, send: Callable[[str, StepRequest], object]
    ) -> None:
        self._plan, self._spec, self._send = plan, spec, send
        self._next_index = 0
        self._reports: dict[int, dict[str, StepReport]] = defaultdict(dict)
        self._reported = Notifier()

    def accept(self, node: str, report: StepReport) -> None:
        if report.round < self._next_index:
            self._reports[report.round][node] = report
            self._reported.notify()

    async def run(
        self, batches: Iterable[Batch], ahead: Callable[[], int] = lambda: STEPS_AHEAD
    ) -> AsyncIterator[Outcome]:
        running: deque[StepRequest] = deque()
        for batch in batches:
            running.append(self.start(*batch))
            while len(running) >= ahead():
                yield await self.finish(running.popleft())
        while running:
            yield await self.finish(running.popleft())

    def start(self, step: Step, rows: Sequence[TokenSequence]) -> StepRequest:
        index, self._next_index = self._next_index, self._next_index + 1
        microbatches = split_batch(rows, self._plan.microbatches, self._plan.slices) if rows else ()
        targets = count_targets(rows)
        request = StepRequest(index, step.number, step.lr, targets, microbatches, step.checkpoint)
        for node in self._plan.nodes:
            self._send(node, request.for_node(self._plan, node, self._spec))
        return request

    async def finish(self, request: StepRequest) -> Outcome:
        reports = self._reports[request.index]
        await self._reported.wait_for(lambda: len(reports) >= len(self._plan.nodes))
        return Outcome(request, self._reports.pop(request.index))
