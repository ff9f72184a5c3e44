"""The passes of a node's part in a pipeline, as a state machine: messages in, messages out."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from hecopipe.core.errors import PeerError
from hecopipe.gradcode.messages import Cancellation, StageTask, SyncTask
from hecopipe.model.device import synchronize
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline import messages
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.training.coding import Offload, StepCoding
from hecopipe.training.flow_codec import FlowCodec
from hecopipe.training.passes import StepPasses
from hecopipe.training.updates.pipelined import Send, UpdateInbox, Work

Input = messages.StageInput | StageTask | SyncTask | Cancellation

# Tensors of each flow that are decoded before their turn. Further ones wait as small payloads.
_DECODED_AHEAD = 2


@dataclass
class Inbox(UpdateInbox):
    """What has arrived for one step request."""

    request: messages.StepRequest | None = None
    payloads: dict[Pass, bytes] = field(default_factory=dict)
    task: StageTask | None = None
    is_cancelled: bool = False


class OpenStep(NamedTuple):
    request: messages.StepRequest
    passes: StepPasses
    coding: StepCoding
    report: messages.StepReport


class BaseStage(ABC):
    """Runs each step's passes, and reports to the scheduler. Subclasses deal with the weights.

    Under a plan with staleness, a training step begins while the one before it is still open.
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
        """Tensors are encoded and decoded through `offload`, whose thread also calls `send`."""
        self.executor, self._plan, self._send, self._offload = executor, plan, send, offload
        # MPS is not safe on two threads, so there the codec thread is given tensors on the CPU.
        is_mps = executor.device.type == "mps"
        self._codec_device = torch.device("cpu") if is_mps else executor.device
        self._codec = FlowCodec(executor.spec, self._codec_device, plan.staleness, settings)
        self._schedule = PipelineSchedule(plan, node)
        self._inboxes: dict[int, Inbox] = defaultdict(Inbox)
        self._open: deque[OpenStep] = deque()  # the first has the index `_index`
        self._decoding: dict[Pass, Future[torch.Tensor]] = {}
        self._index, self._busy_s, self.has_trained = 0, 0.0, False
        self._max_ahead = messages.STEPS_AHEAD
        self._ending = self._end_steps()

    def accept(self, message: Input) -> None:
        index = message.index if isinstance(message, messages.StepRequest) else message.round
        if isinstance(message, Cancellation) and index < self._index:
            return
        if not self._index <= index <= self._index + self._max_ahead:
            raise PeerError(f"a message for request {index} came during request {self._index}")
        inbox = self._inboxes[index]
        match message:
            case messages.StepRequest():
                inbox.request = message
            case messages.TensorMessage():
                which = Pass(message.segment, message.microbatch, message.backward, index)
                inbox.payloads[which] = message.payload
            case messages.TiedGradient():
                inbox.tied[message.parameter] = message
            case messages.PartialGradNorm():
                inbox.partial_norm = message
            case messages.GlobalGradNorm():
                inbox.global_norm = message
            case StageTask():
                inbox.task = message
            case Cancellation():
                inbox.is_cancelled = True

    def advance(self) -> bool:
        """Do one piece of work. Return False if there is none until a message or a task comes."""
        start = time.perf_counter()
        if worked := next(self._ending) or self._run_pass():
            synchronize(self.executor.device)
        self._busy_s += time.perf_counter() - start
        return worked

    @abstractmethod
    def _before_passes(self, request: messages.StepRequest, inbox: Inbox) -> None:
        """Get ready for a step that has just become the oldest open one."""

    @abstractmethod
    def _after_passes(self, step: OpenStep, inbox: Inbox) -> Work:
        """Use the gradients of the oldest open step, whose passes have all run."""

    def _can_begin(self, inbox: Inbox) -> bool:
        return True

    def _end_steps(self) -> Work:
        """Take the oldest open step through to its report, again and again."""
        while True:
            inbox = self._inboxes[self._index]
            while not self._open:
                if inbox.request and self._can_begin(inbox):
                    self._begin(inbox.request)
                else:
                    yield False
            request, passes, coding, report = step = self._open[0]
            self._before_passes(request, inbox)
            while not self._schedule.is_finished(request.index):
                yield False
            yield from self._after_passes(step, inbox)
            while not coding.is_done():
                yield False
            self.has_trained |= request.trains and not report.is_cancelled
            report.loss_sum, report.coded = passes.loss_sum, coding.noise.coded
            report.coding_s, report.compute_s, self._busy_s = coding.seconds, self._busy_s, 0.0
            self._open.popleft()
            self._schedule.remove(self._index)
            del self._inboxes[self._index]
            self._index += 1
            self._send(SCHEDULER, report)
            yield True

    def _begin(self, request: messages.StepRequest) -> None:
        passes = StepPasses(self.executor, self._plan, request)
        coding = StepCoding(request, self._plan, self._codec, self._offload, self._send)
        self._open.append(OpenStep(request, passes, coding, messages.StepReport(request.index)))
        self._schedule.add(request.index, len(request.microbatches), trains=request.trains)

    def _run_pass(self) -> bool:
        if 0 < len(self._open) <= self._plan.staleness and self._open[0].request.trains:
            following = self._inboxes[self._index + 1].request
            if following and following.trains:
                self._begin(following)
        self._decode_ahead()
        which = self._schedule.take([each for each, task in self._decoding.items() if task.done()])
        if which is None:
            return False
        decoding = self._decoding.pop(which, None)
        self._decode_ahead()
        received = decoding.result().to(self.executor.device) if decoding else None
        self._compute(self._open[which.round - self._index], which, received)
        return True

    def _compute(self, step: OpenStep, which: Pass, received: torch.Tensor | None) -> None:
        if (result := step.passes.run(which, received)) is not None:
            step.coding.send(result.to(self._codec_device), which.onward)

    def _decode_ahead(self) -> None:
        for step in self._open:
            step.coding.is_done()  # or a failed encoding would leave the pipeline waiting
        for passes in self._schedule.inputs_ahead(_DECODED_AHEAD):
            for which in (each for each in passes if each not in self._decoding):
                if (payload := self._inboxes[which.round].payloads.pop(which, None)) is None:
                    break  # a flow is decoded in order
                step = self._open[which.round - self._index]
                self._decoding[which] = self._decode(step, payload, which)

    def _decode(self, step: OpenStep, payload: bytes, which: Pass) -> Future[torch.Tensor]:
        return step.coding.decode(payload, which)
