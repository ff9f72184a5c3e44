"""Polling a scheduler's status, and keeping the history that the scheduler does not."""

from __future__ import annotations

import threading
import time
from array import array
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.status import (
    ClusterStatus,
    History,
    JobStatus,
    JobUpdate,
    LinkStats,
    StepMetrics,
)

_LINK_SAMPLES, _QUEUE_SAMPLES, _MAX_EVENTS = 90, 10, 200
_MAX_ENDED_JOBS = 20


@dataclass
class JobHistory:
    status: JobStatus
    steps: array[int] = field(default_factory=lambda: array("I"))  # which may have gaps
    losses: array[float] = field(default_factory=lambda: array("d"))
    last_step: StepMetrics | None = None
    totals: History = field(default_factory=History)
    events: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=_MAX_EVENTS))
    known_notes: int = 0
    is_whole: bool = False  # the job had ended when it was last read

    def add(self, update: JobUpdate) -> None:
        self.status, self.totals = update.job, update.history or History()
        self.steps.extend(step.step for step in update.steps)
        self.losses.extend(step.loss for step in update.steps)
        self.last_step = update.steps[-1] if update.steps else self.last_step
        self.events += zip(self.totals.note_times, update.notes, strict=False)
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
    """Track a cluster and its newest jobs, deleted ones included."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client = client
        self.cluster = ClusterStatus((), ())
        self.jobs: dict[str, JobHistory] = {}  # oldest first
        self.links: dict[tuple[str, str], LinkHistory] = {}
        self.trouble = ""
        self.lock = threading.Lock()  # held while what is above changes

    def refresh(self) -> None:
        try:
            cluster = self._client.status()
            waiting = [job for job in cluster.jobs if not job.state.is_final]
            kept = [job for job in cluster.jobs if job.state.is_final]
            ended = *cluster.deleted_jobs, *kept[-_MAX_ENDED_JOBS:]
            by_end = sorted(map(self._read, ended), key=lambda job: job.totals.ended_at)
            jobs = {job.status.id: job for job in (*by_end, *map(self._read, waiting))}
        except HecopipeError as error:
            self.trouble = str(error)
            return
        now = {(sender, link.peer): link for sender, link in cluster.links}
        with self.lock:
            self.trouble, self.cluster, self.jobs = "", cluster, jobs
            self.links = {
                ends: self.links.get(ends, LinkHistory()).add(link) for ends, link in now.items()
            }

    def _read(self, status: JobStatus) -> JobHistory:
        job = self.jobs.get(status.id)
        # A resumed job numbers its steps and notes anew, so a history that has ended is replaced.
        if job is None or (
            job.is_whole and (status.state, status.step) != (job.status.state, job.status.step)
        ):
            job = JobHistory(status)
        with suppress(NotFoundError):  # forgotten between the two calls
            while not job.is_whole:
                update = self._client.poll(
                    status.id, job.steps[-1] if job.steps else 0, job.known_notes
                )
                with self.lock:
                    job.add(update)
                job.is_whole = update.job.state.is_final and not (update.steps or update.notes)
                if not update.job.state.is_final and (
                    not update.steps or job.steps[-1] >= update.job.step
                ):
                    break
        return job
