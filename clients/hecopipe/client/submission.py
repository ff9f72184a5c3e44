"""A job that this client is in charge of: submitted or resumed, and stopped on Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hecopipe.client.following import Follower, Observer, way_on
from hecopipe.client.run_folder import RunFolder, RunRecord
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.errors import HecopipeError, InputError, describe
from hecopipe.request import JobRequest, new_job_id
from hecopipe.rpc.errors import NotFoundError
from hecopipe.status import JobState, JobStatus


class Submission:
    def __init__(
        self,
        client: SchedulerClient,
        folder: RunFolder,
        observer: Observer,
        on_status: Callable[[JobStatus], None],
        *,
        resumes: bool,
    ) -> None:
        self._client, self._folder, self._observer = client, folder, observer
        self._on_status, self._earlier, self._is_replacing = on_status, folder.record, False
        self._is_new = not resumes
        self._job_id = self._earlier.job if self._earlier and resumes else new_job_id()
        self._follower = Follower(client, self._job_id, folder, observer)

    def send(self, request: JobRequest, options: Mapping[str, Any]) -> None:
        record = RunRecord(self._job_id, dict(options), request)
        (self._submit if self._is_new else self._resume)(record, request)

    def withdraw(self) -> bool:
        """A new job that has ended before its first step leaves the folder as it was."""
        if is_void := self._is_new and not self._folder.last_step:
            self._folder.write_record(self._earlier)
        return is_void

    def run_to_end(self) -> None:
        try:
            job = self._follower.follow(self._see)
        except KeyboardInterrupt:
            self._observer.say("stopping, after a checkpoint; another Ctrl-C does not wait for it")
            self._client.stop(self._job_id)
            job = self._follower.follow(self._see)
            if job.state is JobState.STOPPED:
                sequel = (
                    " before its first step" if self._delete_if_void(job) else f". {way_on(job)}"
                )
                raise KeyboardInterrupt(f"the job is stopped{sequel}") from None
        except OSError as error:
            self._client.stop(self._job_id)
            job = self._client.job(self._job_id)
            raise HecopipeError(f"{describe(error)}. {way_on(job)}") from error
        self._delete_if_void(job)
        self._follower.finish(job)

    def run_until_checked(self) -> str:
        def is_checked(job: JobStatus) -> bool:
            return job.state > JobState.CHECKING or bool(
                job.state is JobState.QUEUED and job.detail
            )

        job = self._follower.follow(is_checked)
        if job.state in (JobState.FAILED, JobState.STOPPED):
            self._delete_if_void(job)
            self._follower.finish(job)
        self._drop_replaced_job()
        return job.id

    def _submit(self, record: RunRecord, request: JobRequest) -> None:
        if self._earlier and not self._earlier.is_complete:
            self._is_replacing = True
            with suppress(NotFoundError):  # or the new job would wait for it
                self._client.stop(self._earlier.job)
        self._folder.write_record(record)  # first, so that no job is left without its folder
        try:
            self._client.submit(self._job_id, request)
        except InputError:
            self.withdraw()
            raise

    def _resume(self, record: RunRecord, request: JobRequest) -> None:
        assert self._earlier is not None
        try:
            self._client.resume(self._job_id, request)
        except NotFoundError:
            there = self._earlier.options.get("scheduler")
            raise InputError(
                f"this scheduler does not have the run's job {self._job_id}. It was "
                + (f"with the scheduler at {there}" if there else "a local run")
                + ": resume it there, or start again with --overwrite"
            ) from None
        self._folder.write_record(record)

    def _see(self, job: JobStatus) -> bool:
        self._on_status(job)
        if job.step:
            self._drop_replaced_job()
        return False

    def _drop_replaced_job(self) -> None:
        if self._is_replacing and self._earlier:
            self._is_replacing = False
            with suppress(HecopipeError):
                self._client.delete(self._earlier.job)

    def _delete_if_void(self, job: JobStatus) -> bool:
        if is_void := job.state is not JobState.DONE and self.withdraw():
            with suppress(HecopipeError):
                self._client.delete(job.id)
        return is_void
