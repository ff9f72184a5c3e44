"""Feeding rounds to a pipeline, and collecting each node's report on them."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.data.rows import Row
from hecopipe.pipeline.messages import ROUNDS_AHEAD, Report, Round
from hecopipe.plan import Plan
from hecopipe.scheduler.meter import Links, StepTaken


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    step: int = 0
    lr: float = 0.0
    checkpoint: str = ""


@dataclass(frozen=True)
class Outcome:
    round: Round
    reports: dict[str, Report]

    @property
    def loss_sum(self) -> float:
        return sum(report.loss_sum for report in self.reports.values())

    @property
    def links(self) -> Links:
        return {(node, k.peer): k for node, report in self.reports.items() for k in report.links}

    def as_step(self) -> StepTaken:
        work, reports = self.round, list(self.reports.values())
        return StepTaken(
            step=work.step,
            loss=self.loss_sum / max(1, work.target_tokens),
            tokens=work.target_tokens,
            lr=work.lr,
            grad_norm=reports[0].grad_norm,
            compute_s={node: report.compute_s for node, report in self.reports.items()},
            links=self.links,
            coded=[each for report in reports for each in report.coded],
            wire_bytes=sum(report.wire_bytes for report in reports),
        )


class RoundFeeder:
    """Stays several rounds ahead, so that no stage ever waits for the scheduler."""

    def __init__(self, plan: Plan, send: Callable[[str, Round], object]) -> None:
        self._plan, self._send = plan, send
        self._next_index = 0
        self._reports: dict[int, dict[str, Report]] = defaultdict(dict)
        self._reported = asyncio.Event()

    def accept(self, node: str, report: Report) -> None:
        if report.round < self._next_index:
            self._reports[report.round][node] = report
            self._reported.set()

    async def run(
        self, batches: Iterable[Batch], ahead: Callable[[], int] = lambda: ROUNDS_AHEAD
    ) -> AsyncIterator[Outcome]:
        running: deque[Round] = deque()
        for batch in batches:
            running.append(self._start(batch))
            while len(running) >= ahead():
                yield await self._finish(running.popleft())
        while running:
            yield await self._finish(running.popleft())

    def _start(self, batch: Batch) -> Round:
        microbatches = split_batch(batch.rows, self._plan.microbatches) if batch.rows else ()
        targets = count_targets(batch.rows)
        work = Round(
            self._next_index, batch.step, batch.lr, targets, microbatches, batch.checkpoint
        )
        self._next_index += 1
        first, last = self._plan.segments[0].node, self._plan.segments[-1].node
        for node in self._plan.nodes:
            self._send(node, work.trimmed(inputs=node == first, targets=node == last))
        return work

    async def _finish(self, work: Round) -> Outcome:
        while len(self._reports[work.index]) < len(self._plan.nodes):
            self._reported.clear()
            await self._reported.wait()
        return Outcome(work, self._reports.pop(work.index))
