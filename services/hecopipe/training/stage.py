"""A node's part in a pipeline job, as a state machine: messages in, messages out.

A training round goes through three phases:

    passes   forward and backward, in whatever order their inputs allow
    tally    add this node's squared gradient norm to that of the nodes after it, and send it back
    commit   the whole norm comes forward from the first node; clip by it, and step

The tally follows the last gradient and the commit leads the next activation, so neither adds a
round trip, and the scheduler is not waited for.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig

from hecopipe.errors import PeerError
from hecopipe.model.anatomy import Anatomy
from hecopipe.model.compact import stored_bytes
from hecopipe.model.cut import CutModel
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import add_lora
from hecopipe.pipeline import messages
from hecopipe.pipeline.messages import Commit, Report, Round, Tally, Tensor, TiedGradient
from hecopipe.pipeline.order import Pass, PassOrder
from hecopipe.plan import Flow, Plan
from hecopipe.seeds import derive_seed
from hecopipe.spec import TrainSpec
from hecopipe.status import SCHEDULER
from hecopipe.training import tied
from hecopipe.training.coding import FlowCoder
from hecopipe.training.optimizer import Optimizer
from hecopipe.training.passes import RoundPasses
from hecopipe.training.snapshot import Snapshot

Send = Callable[[str, messages.StageOutput], None]
# Yields True after a piece of work, and False while it waits for a message.
_Work = Generator[bool, None, None]
_STATE_PER_WEIGHT = 3  # itself, and AdamW's two moments


@dataclass
class _Arrived:
    round: Round | None = None
    payloads: dict[Pass, bytes] = field(default_factory=dict)
    tied: dict[str, TiedGradient] = field(default_factory=dict)
    tally: Tally | None = None
    commit: Commit | None = None


class Stage:
    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        anatomy: Anatomy,
        plan: Plan,
        node: str,
        spec: TrainSpec,
        device: torch.device,
        send: Send,
        advised_bits: Mapping[Flow, float],
        save: Callable[[Snapshot], None],
    ) -> None:
        self._plan, self._node, self._spec, self._device = plan, node, spec, device
        self._send, self._coder = send, FlowCoder(spec, device, advised_bits)
        model = load_segments(folder, config, anatomy, plan.segments_of(node), device, spec.frozen)
        if not spec.full:
            add_lora(model, anatomy, spec)
        self.model = CutModel(model, anatomy, recomputes=plan.recompute)
        self.weight_bytes: int = sum(map(stored_bytes, model.parameters()))
        self._optimizer = Optimizer(dict(model.named_parameters()), spec)
        # Without its copy of a tied embedding, if the first node has the original.
        self._own = {
            name: parameter
            for name, parameter in self._optimizer.parameters.items()
            if anatomy.uses(plan.segments_of(node), name)
        }
        self.state_bytes = _STATE_PER_WEIGHT * sum(each.nbytes for each in self._own.values())
        self._save = save
        self._snapshot: Snapshot | None = None
        self.has_trained = False

        nodes, place = plan.nodes, plan.nodes.index(node)
        self._previous = nodes[place - 1] if place else None
        self._next = nodes[place + 1] if place + 1 < len(nodes) else None
        ends = {plan.segments[0].node, plan.segments[-1].node}
        shares_ends = len(ends) == 2 and node in ends
        self._tied = sorted(filter(anatomy.is_tied, self._optimizer.parameters)) * shares_ends
        self._other_end = min(ends - {node}, default=node)

        self._arrived: dict[int, _Arrived] = defaultdict(_Arrived)
        self._index = 0
        self._busy_s = 0.0
        self._work = self._run_rounds()

    def accept(self, message: messages.StageInput) -> None:
        index = message.index if isinstance(message, Round) else message.round
        if not self._index <= index <= self._index + messages.ROUNDS_AHEAD:
            raise PeerError(f"a message for round {index} came during round {self._index}")
        arrived = self._arrived[index]
        match message:
            case Round():
                arrived.round = message
            case Tensor():
                which = Pass(message.segment, message.microbatch, message.backward)
                arrived.payloads[which] = message.payload
            case TiedGradient():
                arrived.tied[message.parameter] = message
            case Tally():
                arrived.tally = message
            case Commit():
                arrived.commit = message

    def advance(self) -> bool:
        """Do one piece of work. False if there is none until another message comes."""
        start = time.perf_counter()
        worked = next(self._work)
        self._busy_s += time.perf_counter() - start
        return worked

    def save_trained(self, path: Path) -> None:
        save_file({name: p.detach().cpu().contiguous() for name, p in self._own.items()}, path)

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._optimizer.restore(tensors)

    def _run_rounds(self) -> _Work:
        while True:
            arrived = self._arrived[self._index]
            while arrived.round is None:
                yield False
            work = arrived.round
            passes = RoundPasses(
                self.model, self._plan, self._spec, self._device, work, self._coder
            )
            yield from self._run_passes(work, passes, arrived)
            report = Report(work.index, passes.loss_sum, coded=passes.noise.coded)
            if work.trains:
                yield from self._tally(work, arrived)
                yield from self._commit(work, arrived)
                assert arrived.commit is not None
                report.grad_norm = arrived.commit.grad_norm
                self.has_trained = True
            if work.checkpoint:
                state = self._optimizer.state_of(self._own)
                self._snapshot = Snapshot(work.checkpoint, state, self.model.anatomy.layer_of)
                self._save(self._snapshot)
            report.compute_s, self._busy_s = self._busy_s, 0.0
            del self._arrived[self._index]
            self._index += 1
            self._send(SCHEDULER, report)
            yield True

    def _run_passes(self, work: Round, passes: RoundPasses, arrived: _Arrived) -> _Work:
        order = PassOrder(self._plan, self._node, len(work.microbatches), trains=work.trains)
        while not order.finished:
            which = order.take(arrived.payloads)
            if which is not None:
                result = passes.run(which, arrived.payloads.pop(which, None))
                if result is not None:
                    self._send(self._plan.segments[result.segment].node, result)
            yield which is not None

    def _tally(self, work: Round, arrived: _Arrived) -> _Work:
        parameters = self._optimizer.parameters
        for name in self._tied:
            seed = derive_seed(self._spec.seed, "tied", work.step, self._previous is None)
            encoded = tied.share_gradient(parameters[name], self._spec, seed)
            self._send(self._other_end, TiedGradient(self._index, name, *encoded))
        if self._previous is None:
            yield from self._add_tied_gradients(arrived)
        # The first node counts the tied gradients, once it has summed them.
        square = self._optimizer.grad_square(leave_out=self._tied if self._previous else ())
        if self._next is not None:
            while arrived.tally is None:
                yield False
            square += arrived.tally.grad_square
        if self._previous is None:
            arrived.commit = Commit(self._index, math.sqrt(square))
        else:
            self._send(self._previous, Tally(self._index, square))

    def _commit(self, work: Round, arrived: _Arrived) -> _Work:
        while arrived.commit is None:
            yield False
        if self._next is not None:
            self._send(self._next, arrived.commit)
        if self._previous is not None:
            yield from self._add_tied_gradients(arrived)
        while self._snapshot and not self._snapshot.is_free.is_set():
            yield False
        if math.isfinite(arrived.commit.grad_norm):
            self._optimizer.step(work.lr, arrived.commit.grad_norm)
        else:
            self._optimizer.discard_gradients()

    def _add_tied_gradients(self, arrived: _Arrived) -> _Work:
        for name in self._tied:
            while name not in arrived.tied:
                yield False
            tied.add_gradient(self._optimizer.parameters[name], arrived.tied[name])
