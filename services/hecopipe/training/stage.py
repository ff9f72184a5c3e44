"""A stage of a pipeline that updates its own weights, and saves its parts of checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.messages import StepRequest
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Plan
from hecopipe.training.base_stage import BaseStage, Inbox, OpenStep
from hecopipe.training.coding import Offload
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.pipelined import PipelinedUpdate, Send, Work

_STATE_PER_WEIGHT = 3  # the weight, and AdamW's two moments


class PipelineStage(BaseStage):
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
        super().__init__(executor, plan, node, send=send, offload=offload, settings=settings)
        self._update, self._save = PipelinedUpdate(executor, plan, node, send), save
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

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._update.restore(tensors)

    def save_trained(self, path: Path) -> None:
        save_file({name: p.detach().cpu().contiguous() for name, p in self._own.items()}, path)

    def _before_passes(self, request: StepRequest, inbox: Inbox) -> None:
        if request.trains:
            self._update.prepare(request)

    def _compute(self, step: OpenStep, which: Pass, received: torch.Tensor | None) -> None:
        self._update.install(which.round - self._index if step.request.trains else None)
        super()._compute(step, which, received)

    def _after_passes(self, step: OpenStep, inbox: Inbox) -> Work:
        if step.request.trains:
            yield from self._update.run(step.request, inbox, self._is_snapshot_done)
            assert inbox.global_norm is not None
            step.report.grad_norm = inbox.global_norm.grad_norm
        if name := step.request.checkpoint:
            state, layer_of = self._update.state_of(self._own), self.executor.cut.structure.layer_of
            self._snapshot = Snapshot(name, state, layer_of, may_copy=not self._has_budget)
            self._save(self._snapshot)

    def _is_snapshot_done(self) -> bool:
        return self._snapshot is None or self._snapshot.is_free.is_set()
