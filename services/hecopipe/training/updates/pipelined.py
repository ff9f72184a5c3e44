"""A pipeline's update rule: every stage clips by the whole model's gradient norm, and steps.

Each node adds its squared norm to a sum that follows the last gradient upstream. The first node
then sends the whole norm downstream, ahead of the next activations, so neither adds a round trip.
With staleness they are the activations of the step after the next, so nobody waits for the norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field

import torch

from hecopipe.core.seeds import derive_seed
from hecopipe.gradcode.messages import StageResult
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.messages import (
    GlobalGradNorm,
    PartialGradNorm,
    StageOutput,
    StepRequest,
    TiedGradient,
)
from hecopipe.schema.plan import Plan
from hecopipe.training.updates import tied
from hecopipe.training.updates.optimizer import Optimizer
from hecopipe.training.updates.versions import WeightVersions

Send = Callable[[str, StageOutput | StageResult], None]
# Yields True after a piece of work, and False while it waits for a message.
Work = Generator[bool, None, None]


@dataclass
class UpdateInbox:
    tied: dict[str, TiedGradient] = field(default_factory=dict)
    partial_norm: PartialGradNorm | None = None
    global_norm: GlobalGradNorm | None = None
    ends_change: bool = False  # for the first node to pass on, with local steps


class PipelinedUpdate:
    def __init__(self, executor: StageExecutor, plan: Plan, node: str, send: Send) -> None:
        self.optimizer = Optimizer(dict(executor.model.named_parameters()), executor.spec)
        self._versions = WeightVersions(executor.model, self.optimizer) if plan.staleness else None
        self._spec, self._send = executor.spec, send
        nodes, index = plan.nodes, plan.nodes.index(node)
        self._previous = nodes[index - 1] if index else None
        self._next = nodes[index + 1] if index + 1 < len(nodes) else None
        ends = {plan.segments[0].node, plan.segments[-1].node}
        is_tied = executor.cut.structure.is_tied
        shares_ends = len(ends) == 2 and node in ends
        self._tied = sorted(filter(is_tied, self.optimizer.parameters)) if shares_ends else []
        self._other_end = min(ends - {node}, default=node)

    def install(self, ahead: int | None) -> None:
        """Make the model compute for the oldest step (0), the next (1), or evaluation (None)."""
        if self._versions:
            self._versions.install(ahead)

    def prepare(self, request: StepRequest) -> None:
        """Get ready for the step after this one, which has just become the oldest."""
        if self._versions:
            self._versions.predict_next(request.lr)

    def state_of(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        versions = self._versions.state_of(names) if self._versions else {}
        return self.optimizer.state_of(names) | versions

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.optimizer.restore(self._versions.restoring(tensors) if self._versions else tensors)

    def run(self, request: StepRequest, inbox: UpdateInbox, may_write: Callable[[], bool]) -> Work:
        """Agree on `inbox.global_norm`, and update the weights once `may_write` returns True."""
        if self._versions:
            self._versions.hand_over_gradients()
        yield from self._add_norm(request, inbox)
        while inbox.global_norm is None:
            yield False
        if self._next is not None:
            self._send(self._next, inbox.global_norm)
        if self._previous is not None:
            yield from self._add_tied_gradients(inbox)
        while not may_write():
            yield False
        if math.isfinite(inbox.global_norm.grad_norm):
            self.optimizer.step(request.lr, inbox.global_norm.grad_norm)
        else:
            self.optimizer.discard_gradients()
        if self._versions:
            self._versions.end_step()

    def _add_norm(self, request: StepRequest, inbox: UpdateInbox) -> Work:
        for name in self._tied:
            seed = derive_seed(self._spec.seed, "tied", request.step, self._previous is None)
            if (parameter := self.optimizer.parameters[name]).grad is None:
                parameter.grad = torch.zeros_like(parameter)  # a worker's share may have no rows
            encoded = tied.share_gradient(parameter, self._spec, seed)
            self._send(self._other_end, TiedGradient(request.index, name, *encoded))
        if self._previous is None:
            yield from self._add_tied_gradients(inbox)
        # The first node counts the tied gradients, once it has summed them.
        square = self.optimizer.grad_square(leave_out=self._tied if self._previous else ())
        if self._next is not None:
            while inbox.partial_norm is None:
                yield False
            square += inbox.partial_norm.grad_square
        if self._previous is None:
            inbox.global_norm = GlobalGradNorm(request.index, math.sqrt(square), inbox.ends_change)
        else:
            self._send(self._previous, PartialGradNorm(request.index, square))

    def _add_tied_gradients(self, inbox: UpdateInbox) -> Work:
        for name in self._tied:
            while name not in inbox.tied:
                yield False
            tied.add_gradient(self.optimizer.parameters[name], inbox.tied[name])
