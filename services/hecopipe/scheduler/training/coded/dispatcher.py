"""The scheduler's end of one worker, whether that is a single node or a pipeline."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.messages import RequestEnd, Usage, WorkRequest, WorkResult
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.coded.setup import CodedSetup
from hecopipe.schema.plan import Plan

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion


class RoundTrip(NamedTuple):
    """The time and the bytes of a request's weights going down, and of its result coming up."""

    link_s: float  # beyond the round trip of an empty link
    down_bytes: int
    up_bytes: int
    held_s: float


@dataclass(frozen=True)
class DispatchContext:
    """What all of a job's dispatchers share."""

    job: Job
    setup: CodedSetup
    compute: ComputeThread
    on_result: Callable[[WorkResult, RoundTrip | None], None]


class Dispatcher(ABC):
    """Loads a worker and sends it requests one at a time, so a slow one gets only the newest."""

    def __init__(self, context: DispatchContext) -> None:
        self._context, self._setup = context, context.setup
        self.usage: dict[str, Usage] = {}  # by node
        self.plan: Plan | None = None  # of a pipeline, once it is loaded
        self.description = ""  # of what was loaded, for the job's notes
        self._update_sizes: list[int] = []

    @abstractmethod
    async def load(self) -> None: ...

    @abstractmethod
    async def hold(self, rank: int) -> None:
        """Make the worker ready for that rank's tasks."""

    @abstractmethod
    async def run(self) -> None:
        """Work until cancelled."""

    @abstractmethod
    def assign(self, request: WorkRequest, version: WeightVersion) -> None: ...

    @abstractmethod
    def end_request(self, end: RequestEnd) -> None: ...

    @abstractmethod
    def links(self) -> Links: ...

    def take_update_sizes(self) -> list[int]:
        """Return the bytes of each weight update that was sent since the last call."""
        sizes, self._update_sizes = self._update_sizes, []
        return sizes

    def take_stage_stats(self) -> Sequence[CodecStats]:
        """Return what a pipeline's stages have encoded for each other since the last call."""
        return ()
