"""Messages between the scheduler and a pipeline's stages; envelope.proto explains each field."""

from __future__ import annotations

import math
import operator
from dataclasses import astuple, dataclass, replace

from hecopipe.checkpoint.manifest import Part
from hecopipe.core.errors import HecopipeError, RetryableError
from hecopipe.schema.plan import Flow, Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import LinkStats

NO_TARGET = -1
# Requests that the scheduler sends before their reports are in. This bounds what a stage holds.
STEPS_AHEAD = 4
QUEUE_REPORT_S = 0.5


@dataclass(frozen=True)
class Microbatch:
    rows: int
    inputs: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    target_counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class StepRequest:
    """Asks the stages for one optimizer step, or for one batch of evaluation."""

    index: int
    step: int  # the optimizer step, from 1; 0 for evaluation
    lr: float
    target_tokens: int
    microbatches: tuple[Microbatch, ...]
    checkpoint: str = ""

    @property
    def trains(self) -> bool:
        return self.step > 0

    def for_node(self, plan: Plan, node: str, spec: TrainSpec) -> StepRequest:
        """Return this request with only the tokens that a node, or its codec, needs."""
        own = plan.segments_of(node)
        inputs, targets = own[0].embeds or (self.trains and spec.codec == "adaptive"), own[-1].head
        microbatches = tuple(
            replace(each, inputs=each.inputs * inputs, targets=each.targets * targets)
            for each in self.microbatches
        )
        return replace(self, microbatches=microbatches)


@dataclass(frozen=True)
class TensorMessage:
    round: int  # the `StepRequest.index`, here and below
    segment: int
    microbatch: int
    backward: bool
    payload: bytes
    sent_at: float = 0.0

    @property
    def flow(self) -> Flow:
        return Flow(self.segment if self.backward else self.segment - 1, self.backward)


@dataclass(frozen=True)
class TiedGradient:
    round: int
    parameter: str
    payload: bytes
    row_scales: bytes = b""


@dataclass(frozen=True)
class PartialGradNorm:
    round: int
    grad_square: float


@dataclass(frozen=True)
class GlobalGradNorm:
    round: int
    grad_norm: float
    ends_change: bool = False


@dataclass(frozen=True)
class _FlowMessage:
    cut: int
    backward: bool

    @property
    def flow(self) -> Flow:
        return Flow(self.cut, self.backward)


@dataclass(frozen=True)
class CodecStats(_FlowMessage):
    """The bytes that the codec emitted for one flow's values, and the noise that it added."""

    values: int = 0
    size: int = 0
    noise: float = 0.0
    coarseness: float = 0.0

    @property
    def bits(self) -> float:
        return 8 * self.size / self.values

    @property
    def precision_bits(self) -> float:
        """The uniform precision, in bits, that would have made the same noise."""
        return -math.log(self.coarseness / self.values, 4)

    def __add__(self, other: CodecStats) -> CodecStats:
        sums = map(operator.add, astuple(self)[2:], astuple(other)[2:])
        return CodecStats(*self.flow, *sums)


@dataclass
class StepReport:
    round: int
    loss_sum: float = 0.0
    grad_norm: float = 0.0
    coded: tuple[CodecStats, ...] = ()
    compute_s: float = 0.0
    wire_bytes: int = 0
    links: tuple[LinkStats, ...] = ()
    coding_s: float = 0.0
    link_wait_s: float = 0.0
    is_cancelled: bool = False


@dataclass(frozen=True)
class CheckpointSaved:
    checkpoint: str
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class FlowQueue(_FlowMessage):
    wait_s: float
    message_bytes: int
    bits: float = 0.0


@dataclass(frozen=True)
class QueueReport:
    queues: tuple[FlowQueue, ...]


@dataclass(frozen=True)
class FlowRate(_FlowMessage):
    bits: float
    floor_bits: float


@dataclass(frozen=True)
class RateAdvice:
    number: int
    patience_s: float
    rates: tuple[FlowRate, ...]
    channel_is_full: bool = False
    codes_lightly: bool = False


@dataclass(frozen=True)
class Failure:
    reason: str
    is_setback: bool = False  # whether the error is retryable

    def error(self, node: str) -> HecopipeError:
        text = f"node {node} failed: {self.reason}"
        return (RetryableError if self.is_setback else HecopipeError)(text, node)


StageInput = StepRequest | TensorMessage | TiedGradient | PartialGradNorm | GlobalGradNorm
StageOutput = TensorMessage | TiedGradient | PartialGradNorm | GlobalGradNorm | StepReport
