"""A node's part in training a pipeline, as a state machine: messages in, messages out."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from hecopipe.core.errors import PeerError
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
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.pipelined import PipelinedUpdate, Send, UpdateInbox, Work

_STATE_PER_WEIGHT = 3  # the weight, and AdamW's two moments
# Tensors of each flow that are decoded before their turn. Further ones wait as small payloads.
_DECODED_AHEAD = 2


@dataclass
class _Inbox(UpdateInbox):
    request: messages.StepRequest | None = None
    payloads: dict[Pass, bytes] = field(default_factory=dict)


class _Step(NamedTuple):
    request: messages.StepRequest
    passes: StepPasses
    coding: StepCoding


class PipelineStage:
    """Runs each step's passes, updates the weights, and reports to the scheduler.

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
        save: Callable[[Snapshot], None],
        has_budget: bool = False,
    ) -> None:
        """Tensors are encoded and decoded through `offload`, whose thread also calls `send`."""
        self.executor, self._plan = executor, plan
        self._send, self._offload, self._save = send, offload, save
        # MPS is not safe on two threads, so there the codec thread is given tensors on the CPU.
        is_mps = executor.device.type == "mps"
        self._codec_device = torch.device("cpu") if is_mps else executor.device
        self._codec = FlowCodec(executor.spec, self._codec_device, plan.staleness, settings)
        self._schedule = PipelineSchedule(plan, node)
        self._update = PipelinedUpdate(executor, plan, node, send)
        self.optimizer = self._update.optimizer
        # What this node saves: not its copy of a tied embedding, which the first node saves.
        self._own = {
            name: parameter
            for name, parameter in self.optimizer.parameters.items()
            if executor.cut.structure.uses(plan.segments_of(node), name)
        }
        own_bytes = sum(each.nbytes for each in self._own.values())
        self.state_bytes = (_STATE_PER_WEIGHT + plan.staleness) * own_bytes
        self._snapshot: Snapshot | None = None
        self._has_budget = has_budget  # which leaves no room for a copy of the state
        self._inboxes: dict[int, _Inbox] = defaultdict(_Inbox)
        self._open: deque[_Step] = deque()  # the first has the index `_index`
        self._decoding: dict[Pass, Future[torch.Tensor]] = {}
        self._index, self._busy_s, self.has_trained = 0, 0.0, False
        self._ending = self._end_steps()

    def accept(self, message: messages.StageInput) -> None:
        index = message.index if isinstance(message, messages.StepRequest) else message.round
        if not self._index <= index <= self._index + messages.STEPS_AHEAD:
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

    def advance(self) -> bool:
        """Do one piece of work. Return False if there is none until a message or a task comes."""
        start = time.perf_counter()
        if worked := next(self._ending) or self._run_pass():
            synchronize(self.executor.device)
        self._busy_s += time.perf_counter() - start
        return worked

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._update.restore(tensors)

    def save_trained(self, path: Path) -> None:
        save_file({name: p.detach().cpu().contiguous() for name, p in self._own.items()}, path)

    def _end_steps(self) -> Work:
        """Take the oldest open step through its update, checkpoint and report, again and again."""
        while True:
            inbox = self._inboxes[self._index]
            while not self._open:
                if inbox.request is None:
                    yield False
                else:
                    self._begin(inbox.request)
            request, passes, coding = self._open[0]
            if request.trains:
                self._update.prepare(request)
            while not self._schedule.is_finished(request.index):
                yield False
            report = messages.StepReport(request.index, passes.loss_sum)
            if request.trains:
                yield from self._update.run(request, inbox, self._is_snapshot_done)
                assert inbox.global_norm is not None
                report.grad_norm, self.has_trained = inbox.global_norm.grad_norm, True
            while not coding.is_done():
                yield False
            if request.checkpoint:
                state, structure = self._update.state_of(self._own), self.executor.cut.structure
                self._snapshot = Snapshot(
                    request.checkpoint, state, structure.layer_of, may_copy=not self._has_budget
                )
                self._save(self._snapshot)
            report.coded, report.coding_s = coding.noise.coded, coding.seconds
            report.compute_s, self._busy_s = self._busy_s, 0.0
            self._open.popleft()
            self._schedule.remove(self._index)
            del self._inboxes[self._index]
            self._index += 1
            self._send(SCHEDULER, report)
            yield True

    def _begin(self, request: messages.StepRequest) -> None:
        passes = StepPasses(self.executor, self._plan, request)
        coding = StepCoding(request, self._plan, self._codec, self._offload, self._send)
        self._open.append(_Step(request, passes, coding))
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
        decoding, ahead = self._decoding.pop(which, None), which.round - self._index
        self._decode_ahead()
        request, passes, coding = self._open[ahead]
        self._update.install(ahead if request.trains else None)
        received = decoding.result().to(self.executor.device) if decoding else None
        if (result := passes.run(which, received)) is not None:
            coding.send(result.to(self._codec_device), which.onward)
        return True

    def _decode_ahead(self) -> None:
        for step in self._open:
            step.coding.is_done()  # or a failed encoding would leave the pipeline waiting
        for passes in self._schedule.inputs_ahead(_DECODED_AHEAD):
            for which in (each for each in passes if each not in self._decoding):
                if (payload := self._inboxes[which.round].payloads.pop(which, None)) is None:
                    break  # a flow is decoded in order
                coding = self._open[which.round - self._index].coding
                self._decoding[which] = coding.decode(payload, which)

    def _is_snapshot_done(self) -> bool:
        return self._snapshot is None or self._snapshot.is_free.is_set()
