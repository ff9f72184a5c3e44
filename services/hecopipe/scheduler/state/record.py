"""A job's record, as nodes keep it: a head that is replaced, and a log that grows in chunks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.scheduler.state.store import Note, StepRow, StoredJob
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.request import JobRequest
from hecopipe.schema.status import JobState, JobStatus

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Head:
    request: JobRequest
    status: JobStatus
    totals: Totals
    manifests: tuple[Manifest, ...]
    format_version: int = FORMAT_VERSION

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Order a job's records. A done job is not later for that, since its results are lost."""
        has_halted = self.status.state in (JobState.STOPPED, JobState.FAILED)
        return self.totals.submissions, has_halted, self.totals.steps_run


@dataclass(frozen=True)
class Chunk:
    steps: tuple[StepRow, ...] = ()
    notes: tuple[Note, ...] = ()


def restore(head: Head, chunks: list[Chunk]) -> tuple[StoredJob, list[StepRow]]:
    """Return the job that a record describes, and its steps."""
    steps = [row for chunk in chunks for row in chunk.steps]
    totals = replace(head.totals, steps=len(steps), tokens=sum(row.tokens for row in steps))
    status = replace(head.status, results=(), waits_for="")
    if status.state is JobState.DONE:  # its results went with the disk
        status = replace(status, state=JobState.EXPORTING)
    notes = [note for chunk in chunks for note in chunk.notes]
    return StoredJob(head.request, status, totals, notes), steps
