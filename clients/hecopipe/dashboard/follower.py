"""Polling a scheduler's status, and keeping the history that the scheduler does not."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.status import (
    ClusterStatus,
    JobState,
    JobStatus,
    JobUpdate,
    LinkStats,
    StepMetrics,
)

_LINK_SAMPLES, _QUEUE_SAMPLES, _MAX_EVENTS = 90, 10, 200


@dataclass
class JobHistory:
    status: JobStatus
    losses: list[float] = field(default_factory=list)  # from step 1
    last_step: StepMetrics | None = None
    # Each with its time of arrival, or None if it happened before the dashboard started.
    events: deque[tuple[float | None, str]] = field(
        default_factory=lambda: deque(maxlen=_MAX_EVENTS)
    )
    known_notes: int = 0

    def add(self, update: JobUpdate, now: float | None) -> None:
        self.status = update.job
        self.losses += (step.loss for step in update.steps)
        self.last_step = update.steps[-1] if update.steps else self.last_step
        self.events += ((now, note) for note in update.notes)
        self.known_notes += len(update.notes)


class LinkHistory:
    def __init__(self) -> None:
        self.rates_mbit: deque[float] = deque(maxlen=_LINK_SAMPLES)
        self._queued: deque[tuple[float, float]] = deque(maxlen=_QUEUE_SAMPLES)

    @property
    def queue_bytes(self) -> float:
        """Return the recent mean queue size, since even a busy link's queue is usually empty."""
        (then, byte_s_then), (now, byte_s) = self._queued[0], self._queued[-1]
        return max(0.0, byte_s - byte_s_then) / (now - then or 1)

    def add(self, link: LinkStats) -> LinkHistory:
        self.rates_mbit.append(link.rate_mbit)
        self._queued.append((time.monotonic(), link.queue_byte_s))
        return self


class ClusterFollower:
    """Track a cluster and its running or last job, whose history outlasts the job's deletion."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client = client
        self.cluster = ClusterStatus((), ())
        self.job: JobHistory | None = None
        self.links: dict[tuple[str, str], LinkHistory] = {}
        self.trouble = ""

    def refresh(self) -> None:
        try:
            self.cluster = self._client.status()
            with suppress(NotFoundError):  # deleted between the two calls
                self._follow_job()
        except HecopipeError as error:
            self.trouble = str(error)
            return
        self.trouble, now = "", {(sender, link.peer): link for sender, link in self.cluster.links}
        self.links = {
            ends: self.links.get(ends, LinkHistory()).add(link) for ends, link in now.items()
        }

    def _follow_job(self) -> None:
        jobs, shown = self.cluster.jobs, self.job
        running = [job for job in jobs if not job.state.is_final]
        # A resumed job numbers its steps and notes anew, so a history that has ended is replaced.
        is_live = shown is not None and not shown.status.state.is_final
        if shown and is_live and (not running or running[0].id == shown.status.id):
            self._catch_up(shown, time.time())
        elif running or (jobs and shown is None):
            status = running[0] if running else jobs[-1]
            self.job = JobHistory(status)
            self._catch_up(self.job, None if status.state > JobState.LOADING else time.time())

    def _catch_up(self, job: JobHistory, now: float | None) -> None:
        while True:
            update = self._client.poll(job.status.id, len(job.losses), job.known_notes)
            job.add(update, now)
            if not update.steps or len(job.losses) >= update.job.step:
                return
