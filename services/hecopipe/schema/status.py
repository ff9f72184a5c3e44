"""The status of nodes, links and jobs. scheduler.proto and common.proto explain each field."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import IntEnum

from hecopipe.core.errors import InputError
from hecopipe.schema.plan import Plan
from hecopipe.schema.request import Evaluated
from hecopipe.storage.files import FileRef

DEFAULT_GRACE_S = 45.0
# Every step's `reason` under local steps, whose reports may come in bursts.
LOCAL_STEPS_REASON = "local steps send their changes at a fixed precision"
# Not a valid node name, so it can stand beside them.
SCHEDULER = "(scheduler)"
# Ends the `detail` of a job that lacks an input. The client that follows it then uploads that.
AWAITS_UPLOAD = "no node here has it, but `hecopipe train --resume` uploads it again"
# A plan's ID is its scheduler's ID, and then a count in this many bits.
PLAN_COUNT_BITS = 24


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def size(count: float) -> str:
    """Format a number of bytes, such as "1.50 GB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.{2 if count < 10 * scale else 0}f} {unit}"
    return f"{count / 1e3:.0f} kB" if count >= 1e3 else f"{count:.0f} B"


def loss_name(rows: int, seen_rows: int) -> str:
    """Name a loss that was measured on `rows`, of which `seen_rows` are trained on too."""
    if not seen_rows:
        return "held-out loss"
    if seen_rows == rows:
        return "loss on taught rows"
    return f"loss on {rows:,} rows ({seen_rows:,} of them taught)"


def check_node_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise InputError(
            f"{name!r} is not a node name: use up to 100 letters, digits, spaces, '.', '-' or '_'"
        )
    return name


@dataclass(frozen=True)
class LinkStats:
    peer: str = ""
    carrier: str = ""
    queue_messages: int = 0
    queue_bytes: int = 0
    queue_wait_s: float = 0.0
    queue_message_s: float = 0.0
    queue_byte_s: float = 0.0
    rate_mbit: float = 0.0
    rtt_s: float = 0.0
    loss: float = 0.0
    delivered_bytes: int = 0
    repair_bytes: int = 0
    silent_s: float = 0.0
    trouble: str = ""


@dataclass(frozen=True)
class NodeInfo:
    name: str
    address: str
    incarnation: int
    device: str
    threads: int
    epoch: int = 0  # the plan ID
    progress: int = 0
    weight_bytes: int = 0
    links: tuple[LinkStats, ...] = ()
    failure: str = ""
    machine: str = ""
    cores: int = 0
    role: str = ""
    failure_is_setback: bool = False  # whether the failure is retryable
    busy_s: float = 0.0
    longest_s: float = 0.0
    chore_s: float = 0.0  # time in the current load, measurement or save
    is_leaving: bool = False
    checkpoints: tuple[str, ...] = ()
    committed: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    budget_bytes: int = 0
    advice: str = ""


@dataclass(frozen=True)
class NodeStatus:
    info: NodeInfo
    state: str
    silent_s: float


class JobState(IntEnum):
    QUEUED = 1
    CHECKING = 2
    PREPARING = 3
    WAITING = 4
    LOADING = 5
    EVALUATING = 6
    TRAINING = 7
    EXPORTING = 8
    DONE = 9
    FAILED = 10
    STOPPED = 11

    @property
    def is_final(self) -> bool:
        return self in (JobState.DONE, JobState.FAILED, JobState.STOPPED)


@dataclass(frozen=True)
class HeldPartitions:
    node: str
    partitions: tuple[int, ...]
    layers: str = ""  # this and `replica` are set if the worker is a pipeline
    replica: tuple[str, ...] = ()

    def __str__(self) -> str:
        numbers = ", ".join(map(str, self.partitions))
        return f"partition{'' if len(self.partitions) == 1 else 's'} {numbers}"


@dataclass(frozen=True)
class WorkAtRisk:
    checkpoint_step: int = 0
    replica_step: int = 0  # of the newest backup
    restart_s: float = 0.0
    loss_s: float = 0.0
    mirror_step: int = 0


@dataclass(frozen=True)
class JobStatus:
    id: str
    model: str
    state: JobState = JobState.QUEUED
    detail: str = ""
    bad_input: bool = False
    step: int = 0
    steps: int = 0
    plan: Plan | None = None
    results: tuple[FileRef, ...] = ()
    holdings: tuple[HeldPartitions, ...] = ()
    exposure: WorkAtRisk = WorkAtRisk()
    data: str = ""
    waits_for: str = ""

    @property
    def nodes(self) -> list[str]:
        """The job's nodes: each pipeline's in order."""
        return self.plan.nodes if self.plan else [each.node for each in self.holdings]


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    tokens: int
    seconds: float
    lr: float
    grad_norm: float
    activation_bits: float
    gradient_bits: float
    wire_bytes: int
    queue_depth: float
    queue_messages: float
    damage: float
    reason: str
    weight_bits: float = 0.0
    staleness: int = 0
    stragglers: tuple[str, ...] = ()


@dataclass(frozen=True)
class History:
    note_times: tuple[float, ...] = ()
    evaluations: tuple[Evaluated, ...] = ()
    loss_name: str = ""
    exported_step: int = 0
    seconds: float = 0.0
    tokens_per_s: float = 0.0
    counts_images: bool = False
    ended_at: float = 0.0


@dataclass(frozen=True)
class JobUpdate:
    job: JobStatus
    steps: tuple[StepMetrics, ...]
    notes: tuple[str, ...]
    history: History | None = None


@dataclass(frozen=True)
class NodePace:
    node: str
    busy_share: float
    straggled_steps: int


@dataclass(frozen=True)
class FlowPace:
    sender: str
    peer: str
    tensors: str
    bits: float


@dataclass(frozen=True)
class Pace:
    job_id: str
    tokens_per_s: float = 0.0
    cause: str = ""
    nodes: tuple[NodePace, ...] = ()
    flows: tuple[FlowPace, ...] = ()
    counts_images: bool = False
    left_s: float = 0.0


@dataclass(frozen=True)
class ClusterStatus:
    nodes: tuple[NodeStatus, ...]
    jobs: tuple[JobStatus, ...]
    scheduler_links: tuple[LinkStats, ...] = ()
    pace: Pace | None = None
    deleted_jobs: tuple[JobStatus, ...] = ()
    listen: str = ""
    uses_certs: bool = False

    @property
    def links(self) -> list[tuple[str, LinkStats]]:
        """Every link, as its sender's name and its statistics."""
        of_nodes = [(node.info.name, link) for node in self.nodes for link in node.info.links]
        return of_nodes + [(SCHEDULER, link) for link in self.scheduler_links]

    def layers_of(self, node: str) -> str:
        for job in (job for job in self.jobs if not job.state.is_final):
            if job.plan:
                return job.plan.layers_of(node)
            for holding in (each for each in job.holdings if each.node == node):
                others = ", ".join(name for name in holding.replica if name != node)
                place = f"{holding.layers}, beside {others}" if others else "all"
                return f"{place}, with {holding if holding.partitions else 'local steps'}"
        return ""
