"""What the trainer needs of a job's replicas. Each way to combine replicas implements this."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, Protocol

from hecopipe.scheduler.checkpointing.manager import CheckpointManager
from hecopipe.scheduler.state.recorder import Links, StepResult


class Step(NamedTuple):
    number: int  # from 1
    lr: float
    checkpoint: str  # the name to save the weights under after this step, if it is not empty
    last: int = 0  # the step after which training pauses, for an evaluation or for good


class Evaluation(NamedTuple):
    loss_sum: float
    targets: int
    links: Links
    correct: int | None = None  # for a classifier


class SyncStrategy(Protocol):
    """Runs steps and evaluations on a job's replicas, and keeps their weights in step."""

    checkpoints: CheckpointManager

    @property
    def wire_bytes(self) -> int:
        """Return the cumulative bytes sent. The recorder adds each `StepResult.wire_bytes`."""

    def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]:
        """Run the steps in order, and yield their results. End early to pause the training."""

    async def evaluate(self) -> Evaluation | None:
        """Measure the loss on the evaluation rows. Return None to pause the training."""

    async def snapshot(self, checkpoint: str) -> None:
        """Make the holders of the weights write them, and report their parts to `checkpoints`."""
