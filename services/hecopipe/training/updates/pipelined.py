"""A pipeline's update rule: every stage clips by the whole model's gradient norm, and steps.

Each node adds its squared norm to a sum that follows the last gradient upstream. The first node
then sends the whole norm downstream, ahead of the next activations, so neither adds a round trip.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from hecopipe.core.seeds import derive_seed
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

Send = Callable[[str, StageOutput], None]
# Yields True after a piece of work, and False while it waits for a message.
Work = Generator[bool, None, None]


@dataclass
class UpdateInbox:
    tied: dict[str, TiedGradient] = field(default_factory=dict)
    partial_norm: PartialGradNorm | None = None
    global_norm: GlobalGradNorm | None = None


class PipelinedUpdate:
    def __init__(self, executor: StageExecutor, plan: Plan, node: str, send: Send) -> None:
        self.optimizer = Optimizer(dict(executor.model.named_parameters()), executor.spec)
        self._spec, self._send = executor.spec, send
        nodes, index = plan.nodes, plan.nodes.index(node)
        self._previous = nodes[index - 1] if index else None
        self._next = nodes[index + 1] if index + 1 < len(nodes) else None
        ends = {plan.segments[0].node, plan.segments[-1].node}
        is_tied = executor.cut.structure.is_tied
        shares_ends = len(ends) == 2 and node in ends
        self._tied = sorted(filter(is_tied, self.optimizer.parameters)) if shares_ends else []
        self._other_end = min(ends - {node}, default=node)

    def run(self, request: StepRequest, inbox: UpdateInbox, may_write: Callable[[], bool]) -> Work:
        """Agree on `inbox.global_norm`, and update the weights once `may_write` returns True."""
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

    def _add_norm(self, request: StepRequest, inbox: UpdateInbox) -> Work:
        for name in self._tied:
            seed = derive_seed(self._spec.seed, "tied", request.step, self._previous is None)
            encoded = tied.share_gradient(self.optimizer.parameters[name], self._spec, seed)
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
            inbox.global_norm = GlobalGradNorm(request.index, math.sqrt(square))
        else:
            self._send(self._previous, PartialGradNorm(request.index, square))

    def _add_tied_gradients(self, inbox: UpdateInbox) -> Work:
        for name in self._tied:
            while name not in inbox.tied:
                yield False
            tied.add_gradient(self.optimizer.parameters[name], inbox.tied[name])
