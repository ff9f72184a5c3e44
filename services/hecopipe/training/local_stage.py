"""A stage of a worker that takes local steps, and exchanges its changes in between."""

from __future__ import annotations

import time
from dataclasses import replace

import torch

from hecopipe.codec import lattice, vectors
from hecopipe.core.seeds import derive_seed
from hecopipe.gradcode.messages import StageResult, SyncTask
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.messages import STEPS_AHEAD, StepRequest
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.training.base_stage import BaseStage, Inbox, Input, OpenStep
from hecopipe.training.coded import flat
from hecopipe.training.coding import Offload
from hecopipe.training.updates.pipelined import PipelinedUpdate, Send, Work


class LocalStage(BaseStage):
    """Its weights are always the averaged ones that it last got, plus its own later steps.

    It never waits for the scheduler. The first stage says with which step a change ends, so all
    stages send the change of the same steps, even one whose task is still on its way.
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
        # A task follows each step at most, and evaluations follow those.
        self._max_ahead = 2 * (executor.spec.max_drift_steps + STEPS_AHEAD)
        self._weights = flat.flatten(flat.trainable_in_order(executor.model))
        self._update, self._place = (
            PipelinedUpdate(executor, plan, node, send),
            plan.nodes.index(node),
        )
        self._averaged = self._weights.clone()
        self._unchanged = self._weights.clone()  # the weights, less the change that is yet to end
        self._steps = 0  # in that change
        self._ended: tuple[torch.Tensor, int] | None = None  # an unsent change, and its last index
        self._task: SyncTask | None = None
        self._resets: dict[int, SyncTask] = {}

    def checksum(self) -> int:
        return lattice.checksum(self._averaged)

    def accept(self, message: Input) -> None:
        if not isinstance(message, SyncTask):
            return super().accept(message)
        if message.resets:
            self._resets[message.round] = message
        else:
            self._task = message
        return super().accept(StepRequest(message.round, 0, 0.0, 0, ()))

    def _before_passes(self, request: StepRequest, inbox: Inbox) -> None:
        if reset := self._resets.pop(request.index, None):
            self._take_averaged(reset)
            self._weights.copy_(self._unchanged.copy_(self._averaged))

    def _after_passes(self, step: OpenStep, inbox: Inbox) -> Work:
        if step.request.trains:
            self._steps += 1
            inbox.ends_change = bool(self._task and self._steps >= self._task.local_steps)
            yield from self._update.run(step.request, inbox, lambda: True)
            assert inbox.global_norm is not None
            step.report.grad_norm, ends = inbox.global_norm.grad_norm, inbox.global_norm.ends_change
        else:
            ends = bool(self._task and self._task.round == step.request.index and not self._ended)
        if ends:
            self._ended, self._steps = (self._weights - self._unchanged, step.request.index), 0
            self._unchanged.copy_(self._weights)
        if task := self._task:
            started = time.perf_counter()
            self._take_averaged(task)
            self._task = replace(task, update=None)
            if self._ended:
                self._answer(task, *self._ended, started)
                self._task = self._ended = None
            yield True

    def _take_averaged(self, task: SyncTask) -> None:
        if task.update:
            flat.apply_update(self._averaged, task.update)
            self._weights.sub_(self._unchanged)
            self._unchanged.copy_(self._averaged)
            if self._ended:
                self._unchanged.add_(self._ended[0])
            self._weights.add_(self._unchanged)

    def _answer(self, task: SyncTask, change: torch.Tensor, index: int, started: float) -> None:
        pieces: tuple[bytes, ...] = ()
        noise, spec = 0.0, self.executor.spec
        if len(change):  # a frozen head may be a stage of its own
            seed = derive_seed(task.seed, self._place)
            pieces, noise = flat.encode_sum(change, spec, task.bits, seed)
            # What the scheduler does not get of this change goes into the next.
            vectors.add_gradient(change, pieces, -flat.shrinkage(noise))
            self._unchanged.sub_(change)
        held_s = time.perf_counter() - started
        self._send(SCHEDULER, StageResult(task.round, pieces, noise, held_s, index))
