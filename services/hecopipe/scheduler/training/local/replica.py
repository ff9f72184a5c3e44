"""The scheduler's end of one worker that takes local steps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from hecopipe.core.seeds import derive_seed
from hecopipe.core.tasks import Notifier
from hecopipe.data.rows import TokenSequence
from hecopipe.gradcode.messages import StageParts, SyncTask
from hecopipe.pipeline.messages import StepRequest
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.training.coded.worker_pipeline import WorkerPipeline
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome
from hecopipe.scheduler.training.strategy import Step
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion

_NO_STEP = Step(0, 0.0, "")
_EMA_WEIGHT = 0.3
_BROKEN_AFTER_S = 10.0
# Under `auto`, a worker spends at most this share of its time on coding weights and changes.
_MAX_CODING_SHARE = 0.05
# A worker that joins later has no Adam moments, so its first steps would be too long.
_LATE_WARMUP_STEPS = 8
# Its next steps are up to this much longer, until they have made up for that.
_CATCH_UP_SHARE = 0.25

OnOutcome = Callable[[Outcome], None]


class Base(NamedTuple):
    """Averaged weights that a worker was sent, and how many merges they are the result of."""

    version: WeightVersion
    merges: int


class Answer(NamedTuple):
    stages: StageParts
    shares: list[int]
    base: Base  # what those steps began from


class LocalReplica:
    """Sends step requests far ahead, so that the worker trains on while it is cut off."""

    def __init__(
        self,
        pipeline: WorkerPipeline,
        members: Sequence[Member],
        spec: TrainSpec,
        changed: Notifier,
    ) -> None:
        self.pipeline, self.members, self._spec, self._changed = pipeline, members, spec, changed
        self._running: deque[tuple[StepRequest, OnOutcome | None]] = deque()
        self.unmerged: dict[int, int] = {}  # shares, by the index of their step request
        self.step_s = self._coding_s = 0.0
        self._owed_lr = 0.0
        self._steps, self._is_late = 0, False
        self._base: Base | None = None
        self._asked_from: Base | None = None  # while a change is awaited
        self._reset_index = -1
        self.sent_sizes: list[int] = []  # of weight updates, until someone takes them

    @property
    def is_present(self) -> bool:
        is_heard = all(member.state != "silent" for member in self.members)
        return is_heard and self.broken_s < _BROKEN_AFTER_S

    @property
    def broken_s(self) -> float:
        """For how long a link between its stages has had no answer, by their recent heartbeats."""
        links = (k for each in self.members if each.state != "silent" for k in each.info.links)
        return max((link.silent_s for link in links if link.peer != SCHEDULER), default=0.0)

    @property
    def queued(self) -> int:
        """The number of steps and evaluation batches that have not been reported."""
        return sum(on_outcome is not None for _, on_outcome in self._running)

    @property
    def is_asked(self) -> bool:
        return self._asked_from is not None

    @property
    def can_be_asked(self) -> bool:
        """A task is taken ahead of its turn, so it must not overtake earlier weights."""
        return bool(self.unmerged) and not self.is_asked and self._has_finished(self._reset_index)

    async def run(self) -> NoReturn:
        while True:
            await self._changed.wait_for(lambda: bool(self._running))
            request, on_outcome = self._running[0]
            outcome = await self.pipeline.finish(request)
            self._running.popleft()
            if request.trains and request.microbatches:
                took_s = max(each.compute_s + each.link_wait_s for each in outcome.reports.values())
                self.step_s += (_EMA_WEIGHT if self.step_s else 1) * (
                    max(took_s, 1e-3) - self.step_s
                )
            if on_outcome:
                on_outcome(outcome)
            self._changed.notify()

    def train(
        self, share: int, step: Step, rows: Sequence[TokenSequence], on_outcome: OnOutcome
    ) -> None:
        self._steps += 1
        if self._steps == 1:
            self._is_late = step.number > _LATE_WARMUP_STEPS
        warmup = min(1.0, self._steps / _LATE_WARMUP_STEPS) if self._is_late else 1.0
        lr = (
            step.lr * warmup
            if warmup < 1
            else step.lr + min(self._owed_lr, _CATCH_UP_SHARE * step.lr)
        )
        self._owed_lr += step.lr - lr
        request = self._start(step._replace(lr=lr), rows, on_outcome)
        self.unmerged[request.index] = share

    def evaluate(self, rows: Sequence[TokenSequence], on_outcome: OnOutcome) -> None:
        self._start(_NO_STEP, rows, on_outcome)

    async def reset(self, base: Base) -> None:
        """Give the worker exactly these weights. All of its steps must have been merged."""
        await self._prepare(base)
        self._reset_index = self._start(_NO_STEP, (), task=SyncTask(0, resets=True)).index

    async def ask(self, base: Base, bits: float) -> None:
        """Send the newest weights, and ask for the worker's change."""
        asked_from = self._base
        # Weights are of no use to a worker with no step to take, unless it has fallen behind.
        if self.queued > 1 or (asked_from and base.merges - asked_from.merges > 1):
            await self._prepare(base)
        steps = self._spec.min_local_steps
        if self._spec.local_steps == "auto" and self.step_s:
            steps = math.ceil(self._coding_s / _MAX_CODING_SHARE / self.step_s)
            steps = min(max(steps, 1), self._spec.max_drift_steps // 4)
        seed = derive_seed(self._spec.seed, "change", min(self.unmerged.values()))
        self._start(_NO_STEP, (), task=SyncTask(0, None, steps, bits, seed))
        self._asked_from = asked_from

    def answer(self) -> Answer | None:
        """Return the change once all stages' parts have come, and the reports of its steps."""
        if not (self._asked_from and (stages := self.pipeline.results())):
            return None
        last_index = stages[0][1].last_index
        shares = [share for index, share in self.unmerged.items() if index <= last_index]
        return Answer(stages, shares, self._asked_from) if self._has_finished(last_index) else None

    def take_answer(self) -> Answer:
        answer = self.answer()
        assert answer is not None
        self.unmerged = {i: each for i, each in self.unmerged.items() if each not in answer.shares}
        self._coding_s, self._asked_from = max(part.held_s for _, part in answer.stages), None
        return answer

    async def _prepare(self, base: Base) -> None:
        if size := await self.pipeline.prepare_update(base.version):
            self.sent_sizes.append(size)
        self._base = base

    def _start(
        self,
        step: Step,
        rows: Sequence[TokenSequence],
        on_outcome: OnOutcome | None = None,
        task: SyncTask | None = None,
    ) -> StepRequest:
        request = self.pipeline.start(step, rows, task)
        self._running.append((request, on_outcome))
        self._changed.notify()
        return request

    def _has_finished(self, index: int) -> bool:
        return not self._running or self._running[0][0].index > index
