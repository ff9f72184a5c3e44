"""A node's part in training a pipeline, as a state machine: messages in, messages out."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import save_file

from hecopipe.core.errors import PeerError
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline import messages
from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.schema.plan import Flow, Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.training.flow_codec import FlowCodec
from hecopipe.training.passes import StepPasses
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.pipelined import PipelinedUpdate, Send, UpdateInbox, Work

_STATE_PER_WEIGHT = 3  # the weight, and AdamW's two moments


@dataclass
class _Inbox(UpdateInbox):
    request: messages.StepRequest | None = None
    payloads: dict[Pass, bytes] = field(default_factory=dict)


class PipelineStage:
    """Runs each step's passes, updates the weights, and reports to the scheduler."""

    def __init__(
        self,
        executor: StageExecutor,
        plan: Plan,
        node: str,
        *,
        send: Send,
        advised_bits: Mapping[Flow, float],
        save: Callable[[Snapshot], None],
    ) -> None:
        self.executor, self._plan, self._node = executor, plan, node
        self._send, self._save = send, save
        self._codec = FlowCodec(executor.spec, executor.device, advised_bits)
        self._update = PipelinedUpdate(executor, plan, node, send)
        self.optimizer = self._update.optimizer
        # What this node saves: not its copy of a tied embedding, which the first node saves.
        self._own = {
            name: parameter
            for name, parameter in self.optimizer.parameters.items()
            if executor.cut.structure.uses(plan.segments_of(node), name)
        }
        self.state_bytes = _STATE_PER_WEIGHT * sum(each.nbytes for each in self._own.values())
        self._snapshot: Snapshot | None = None
        self._inboxes: dict[int, _Inbox] = defaultdict(_Inbox)
        self._index, self._busy_s, self.has_trained = 0, 0.0, False
        self._work = self._run_steps()

    def accept(self, message: messages.StageInput) -> None:
        index = message.index if isinstance(message, messages.StepRequest) else message.round
        if not self._index <= index <= self._index + messages.STEPS_AHEAD:
            raise PeerError(f"a message for request {index} came during request {self._index}")
        inbox = self._inboxes[index]
        match message:
            case messages.StepRequest():
                inbox.request = message
            case messages.TensorMessage():
                which = Pass(message.segment, message.microbatch, message.backward)
                inbox.payloads[which] = message.payload
            case messages.TiedGradient():
                inbox.tied[message.parameter] = message
            case messages.PartialGradNorm():
                inbox.partial_norm = message
            case messages.GlobalGradNorm():
                inbox.global_norm = message

    def advance(self) -> bool:
        """Do one piece of work. Return False if there is none until another message comes."""
        start = time.perf_counter()
        worked = next(self._work)
        self._busy_s += time.perf_counter() - start
        return worked

    def save_trained(self, path: Path) -> None:
        save_file({name: p.detach().cpu().contiguous() for name, p in self._own.items()}, path)

    def _run_steps(self) -> Work:
        while True:
            inbox = self._inboxes[self._index]
            while (request := inbox.request) is None:
                yield False
            passes = StepPasses(self.executor, self._plan, request, self._codec)
            yield from self._run_passes(request, passes, inbox)
            report = messages.StepReport(request.index, passes.loss_sum, coded=passes.noise.coded)
            if request.trains:
                yield from self._update.run(request, inbox, self._is_snapshot_done)
                assert inbox.global_norm is not None
                report.grad_norm, self.has_trained = inbox.global_norm.grad_norm, True
            if request.checkpoint:
                state, structure = self.optimizer.state_of(self._own), self.executor.cut.structure
                self._snapshot = Snapshot(request.checkpoint, state, structure.layer_of)
                self._save(self._snapshot)
            report.compute_s, self._busy_s = self._busy_s, 0.0
            del self._inboxes[self._index]
            self._index += 1
            self._send(SCHEDULER, report)
            yield True

    def _run_passes(self, request: messages.StepRequest, passes: StepPasses, inbox: _Inbox) -> Work:
        count = len(request.microbatches)
        schedule = PipelineSchedule(self._plan, self._node, count, trains=request.trains)
        while not schedule.finished:
            which = schedule.take(inbox.payloads)
            if which and (result := passes.run(which, inbox.payloads.pop(which, None))):
                self._send(self._plan.segments[result.segment].node, result)
            yield which is not None

    def _is_snapshot_done(self) -> bool:
        return self._snapshot is None or self._snapshot.is_free.is_set()
