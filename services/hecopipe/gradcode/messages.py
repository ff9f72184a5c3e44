"""Messages between the scheduler and its workers; see coded.proto and worker.proto."""

from __future__ import annotations

from dataclasses import dataclass

from hecopipe.schema.plan import Flow
from hecopipe.schema.status import LinkStats
from hecopipe.storage.files import FileRef

# Rate adaptation treats all workers together as one cut.
WEIGHTS, GRADIENTS = Flow(0, backward=False), Flow(0, backward=True)

# Where one stage's trainable tensors start and end in the whole model's flat vector.
Spans = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class DatasetInfo:
    rows: int
    labels: tuple[str, ...] = ()
    processor_json: str = ""


@dataclass(frozen=True)
class Shard:
    partition: int
    is_held_out: bool
    file: FileRef


@dataclass(frozen=True)
class Term:
    partition: int
    coefficient: float = 1.0


@dataclass(frozen=True)
class Task:
    """Asks one rank for a weighted sum of partitions' gradients."""

    seat: int  # the rank
    terms: tuple[Term, ...]
    drops_when_late: bool = False


@dataclass(frozen=True)
class WeightUpdate:
    pieces: tuple[bytes, ...] = ()
    checksum: int = 0
    statistics: bytes = b""


@dataclass(frozen=True)
class WorkRequest:
    round: int  # the request ID, here and below
    step: int
    duties: tuple[Task, ...] = ()  # the tasks, in the order to do them
    evaluates: bool = False
    reuse_steps: int = 0
    late_steps: int = 0
    targets: float = 1.0
    bits: float = 0.0
    update: WeightUpdate | None = None
    channel_is_full: bool = False


@dataclass(frozen=True)
class RequestEnd:
    round: int
    step: int


@dataclass(frozen=True)
class Usage:
    wire_bytes: int = 0
    compute_s: float = 0.0
    gradients: int = 0
    link: LinkStats | None = None


@dataclass(frozen=True)
class WorkAck:
    usage: Usage = Usage()


@dataclass(frozen=True)
class PartitionResult:
    partition: int
    step: int
    loss_sum: float = 0.0
    targets: int = 0
    correct: int = 0


@dataclass(frozen=True)
class WorkResult:
    round: int
    step: int
    seat: int  # the rank
    parts: tuple[PartitionResult, ...]
    evaluates: bool = False
    pieces: tuple[bytes, ...] = ()
    statistics: bytes = b""
    bits: float = 0.0
    noise: float = 0.0
    held_s: float = 0.0
    usage: Usage = Usage()


@dataclass(frozen=True)
class StageTask:
    round: int  # the `StepRequest.index`, here and in the next three
    update: WeightUpdate | None = None
    kept: tuple[int, ...] = ()
    partition: int = 0
    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    bits: float = 0.0
    channel_is_full: bool = False
    seed: int = 0


@dataclass(frozen=True)
class StageResult:
    round: int
    pieces: tuple[bytes, ...] = ()
    noise: float = 0.0
    held_s: float = 0.0
    last_index: int = 0


@dataclass(frozen=True)
class Cancellation:
    round: int


@dataclass(frozen=True)
class SyncTask:
    round: int
    update: WeightUpdate | None = None
    local_steps: int = 1
    bits: float = 0.0
    seed: int = 0
    resets: bool = False


StageParts = tuple[tuple[Spans, StageResult], ...]


@dataclass(frozen=True)
class PipelineResult(WorkResult):
    """A pipeline's result, which the scheduler puts together from its stages'. It is never sent."""

    stages: StageParts = ()


def is_awaited(request: WorkRequest, now: RequestEnd) -> bool:
    """Return whether the decoder can still use a result for `request`."""
    is_in_time = request.late_steps > 0 and now.step - request.step <= request.late_steps
    return now.round <= request.round or is_in_time
