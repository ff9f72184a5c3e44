"""Following a job into a run's folder: its steps as they come, and then its results."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from hecopipe.client.run_folder import RunFolder
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.errors import HecopipeError, InputError, describe
from hecopipe.status import JobState, JobStatus, JobUpdate


class Observer(Protocol):
    def on_update(self, update: JobUpdate) -> None: ...

    def on_transfer(self, what: str, done_bytes: int, total_bytes: int) -> None: ...

    def say(self, text: str) -> None: ...


class Follower:
    def __init__(
        self, client: SchedulerClient, job_id: str, folder: RunFolder, observer: Observer
    ) -> None:
        self._client, self._job_id, self._folder = client, job_id, folder
        self._observer = observer
        self._known_notes = 0

    def follow(self, is_enough: Callable[[JobStatus], bool] = lambda _: False) -> JobStatus:
        """To the job's end, at most. It may be called again after an interruption."""
        folder = self._folder
        for update in self._client.watch(self._job_id, folder.last_step, self._known_notes):
            self._known_notes += len(update.notes)
            folder.add_steps(update.steps)
            self._observer.on_update(update)
            if is_enough(update.job):
                break
        return update.job

    def finish(self, job: JobStatus) -> None:
        """Fetches the results of a job that has ended, or raises its error."""
        if job.state is not JobState.DONE:
            kind = InputError if job.bad_input else HecopipeError
            is_kept = self._folder.record and self._folder.record.job == job.id
            raise kind(f"{job.detail}. {way_on(job)}" if is_kept else job.detail)
        try:
            self._fetch(job)
        except (OSError, HecopipeError) as error:
            raise HecopipeError(
                f"could not fetch the results ({describe(error)}). They are kept: "
                "`hecopipe train --resume` with this --out fetches them"
            ) from error
        if self._folder.record and self._folder.record.request:  # or its own folder awaits them
            with suppress(HecopipeError):
                self._client.delete(job.id)

    def _fetch(self, job: JobStatus) -> None:
        total, done = sum(file.size for file in job.results), 0

        def on_bytes(size: int) -> None:
            self._observer.on_transfer("downloading", done + size, total)

        for file in job.results:
            self._client.download(job.id, file, self._folder.incoming / file.name, on_bytes)
            done += file.size
        self._folder.publish()


def way_on(job: JobStatus) -> str:
    if step := job.exposure.checkpoint_step:
        return f"The checkpoint of step {step} is kept: add --resume to go on from it"
    return "There is no checkpoint yet: with --resume it starts again"
