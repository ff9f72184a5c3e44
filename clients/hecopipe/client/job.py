"""The public handle of a training job."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.rpc.address import Address
from hecopipe.schema.status import JobState, JobStatus, StepMetrics


class Job:
    """Control a job from `Cluster.submit` or `Cluster.job`. The job outlives this program."""

    def __init__(self, job_id: str, client: SchedulerClient, address: Address) -> None:
        self.id, self._client, self._address = job_id, client, address

    def status(self) -> JobStatus:
        """Return the job's state and progress, with the fields of Job in scheduler.proto."""
        return self._client.job(self.id)

    def watch(self, on_note: Callable[[str], None] = lambda _: None) -> Iterator[StepMetrics]:
        """Yield every step's metrics from step 1 until the job ends. Raise if the job failed."""
        for update in self._client.watch(self.id, 0, 0):
            for note in update.notes:
                on_note(note)
            yield from update.steps
        if (job := update.job).state is JobState.FAILED:
            raise (InputError if job.bad_input else HecopipeError)(job.detail)

    def stop(self) -> None:
        """Stop the job, and wait until its checkpoint is saved."""
        self._client.stop(self.id)

    def fetch(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """Wait for the job to end, write its results to `out`, and return its summary."""
        from hecopipe.client import training
        from hecopipe.client.following import Observer
        from hecopipe.client.run_folder import RunRecord

        record = RunRecord(
            self.id,
            {"cluster": True} if self._address.relocate else {"scheduler": str(self._address)},
        )
        return training.attach(self._address, record, Path(out), Observer(), overwrite=overwrite)

    def delete(self) -> None:
        """Delete the job's results and checkpoints from the cluster. The job must have ended."""
        self._client.delete(self.id)
