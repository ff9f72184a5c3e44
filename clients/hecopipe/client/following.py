"""Following a job: its steps are recorded in the run's folder, and its results downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from hecopipe.client.results import ResultFetcher
from hecopipe.client.run_folder import RunFolder
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.status import JobState, JobStatus, JobUpdate


class Observer:
    """Receive a run's progress. This base class ignores all of it."""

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

    def follow(
        self, on_status: Callable[[JobStatus], object] = lambda _: False, *, was_lost: bool = False
    ) -> JobStatus:
        """Record steps until the job ends or `on_status` returns true. Call again to continue."""
        folder = self._folder
        known = folder.last_step, self._known_notes
        for update in self._client.watch(self._job_id, *known, was_lost=was_lost):
            self._known_notes += len(update.notes)
            folder.add_steps(update.steps)
            if folder.last_step and folder.record and folder.record.replaces:
                self._client.discard(folder.record.replaces)
                folder.write_record(replace(folder.record, replaces=""))
            self._observer.on_update(update)
            if on_status(update.job):
                break
        return update.job

    def finish(
        self, job: JobStatus, on_status: Callable[[JobStatus], object] = lambda _: False
    ) -> None:
        """Download the results of a job that has ended, or raise its error."""
        own_jobs = self._folder.own_jobs
        if job.state is not JobState.DONE:
            if job.bad_input:
                raise InputError(job.detail)
            raise HecopipeError(
                f"{job.detail}{'.' * (job.detail[-1:] != '?')} {resume_hint(job)}"
                if job.id in own_jobs
                else job.detail
            )
        breaks = self._client.breaks
        try:
            self._fetch(job)
        except NotFoundError:
            if self._client.breaks > breaks:  # a scheduler that took over makes them again
                return self.finish(self.follow(on_status, was_lost=True), on_status)
            raise HecopipeError(
                "the results are gone: see the --out of the job's `train`"
            ) from None
        except (OSError, HecopipeError) as error:
            command = "train --resume" if own_jobs else "attach"
            raise HecopipeError(
                f"could not fetch the results ({describe(error)}). They are kept: "
                f"`hecopipe {command}` with this --out fetches them"
            ) from error
        if own_jobs:  # otherwise the folder that submitted the job still needs the results
            self._client.discard(job.id)
        return None

    def _fetch(self, job: JobStatus) -> None:
        incoming, observer = self._folder.incoming(), self._observer
        ResultFetcher(self._client, job, incoming, observer.on_transfer, observer.say).fetch()
        self._folder.publish()


def resume_hint(job: JobStatus) -> str:
    if step := job.exposure.checkpoint_step:
        return f"The checkpoint of step {step} is kept: `train --resume` goes on from it"
    return "There is no checkpoint yet: `train --resume` starts it again"
