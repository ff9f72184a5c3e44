"""A stage of a pipeline that is one worker: it takes weights, and sends its own gradients."""

from __future__ import annotations

import time
from concurrent.futures import Future

import torch

from hecopipe.codec import lattice
from hecopipe.core.errors import PeerError
from hecopipe.core.seeds import derive_seed
from hecopipe.gradcode.messages import StageResult, StageTask
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.messages import StepRequest, TensorMessage
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.training.base_stage import BaseStage, Inbox, OpenStep
from hecopipe.training.coded import flat
from hecopipe.training.coding import Offload
from hecopipe.training.updates.pipelined import Send, Work


class CodedStage(BaseStage):
    """Keeps the gradient of each partition for its own layers, and sends sums of those.

    A cancelled request still goes through the schedule, with empty tensors. Whatever was encoded
    is then decoded too, so both ends of a flow keep the same codec state.
    """

    def __init__(
        self,
        executor: StageExecutor,
        plan: Plan,
        node: str,
        *,
        send: Send,
        offload: Offload,
        settings: CodecSettings,
    ) -> None:
        super().__init__(executor, plan, node, send=send, offload=offload, settings=settings)
        self._trainable = flat.trainable_in_order(executor.model)
        self._weights, self._place = flat.flatten(self._trainable), plan.nodes.index(node)
        self._gradients: dict[int, torch.Tensor] = {}  # by partition
        self._growing: torch.Tensor | None = None
        self._began_at = 0.0

    def checksum(self) -> int:
        return lattice.checksum(self._weights)

    def _can_begin(self, inbox: Inbox) -> bool:
        return inbox.task is not None

    def _before_passes(self, request: StepRequest, inbox: Inbox) -> None:
        task = inbox.task
        assert task is not None
        self._began_at = time.monotonic()
        self._gradients = {p: each for p, each in self._gradients.items() if p in task.kept}
        if task.update:
            flat.apply_update(self._weights, task.update)
        if request.trains:
            self._growing = torch.zeros_like(self._weights)
            flat.accumulate_into(self._growing, self._trainable)

    def _decode(self, step: OpenStep, payload: bytes, which: Pass) -> Future[torch.Tensor]:
        if payload:
            return super()._decode(step, payload, which)
        self._inboxes[which.round].is_cancelled = True
        return self._offload(lambda: torch.zeros(0))

    def _compute(self, step: OpenStep, which: Pass, received: torch.Tensor | None) -> None:
        if not self._inboxes[which.round].is_cancelled:
            return super()._compute(step, which, received)
        step.report.is_cancelled, to = True, which.onward
        if 0 <= to.segment <= self._plan.last_segment(to.microbatch):
            empty = TensorMessage(to.round, to.segment, to.microbatch, to.backward, b"")
            self._send(self._plan.segments[to.segment].node, empty)
        return None

    def _after_passes(self, step: OpenStep, inbox: Inbox) -> Work:
        task = inbox.task
        assert task is not None
        gradient, self._growing = self._growing, None
        flat.accumulate_into(None, self._trainable)
        if gradient is not None and not step.report.is_cancelled:
            self._gradients[task.partition] = gradient.mul_(task.scale)
        if task.terms and not inbox.is_cancelled:
            self._send(SCHEDULER, self._result(task))
            yield True

    def _result(self, task: StageTask) -> StageResult:
        for partition in {term.partition for term in task.terms} - self._gradients.keys():
            raise PeerError(f"a task names partition {partition}, whose gradient this stage lacks")
        if not len(self._weights):  # a frozen head may be a stage of its own
            return StageResult(task.round)
        total = flat.weighted_sum(task.terms, [self._gradients[t.partition] for t in task.terms])
        seed = derive_seed(task.seed, self._place)
        pieces, noise = flat.encode_sum(total, self.executor.spec, task.bits, seed)
        return StageResult(task.round, pieces, noise, time.monotonic() - self._began_at)
