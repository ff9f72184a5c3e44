"""A job that this client is in charge of: submitted or resumed, and stopped on Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hecopipe.client.following import Follower, Observer, resume_hint
from hecopipe.client.run_folder import RunFolder, RunRecord
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.request import JobRequest, new_job_id
from hecopipe.schema.status import JobState, JobStatus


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
        self.client, self._folder, self._observer = client, folder, observer
        self._on_status, self._earlier = on_status, folder.record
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
            self.client.stop(self._job_id)
            job = self._follower.follow(self._see)
            if job.state is JobState.STOPPED:
                is_void = self._delete_if_void(job)
                sequel = " before its first step" if is_void else f". {resume_hint(job)}"
                raise KeyboardInterrupt(f"the job is stopped{sequel}") from None
        except OSError as error:
            self.client.stop(self._job_id)
            job = self.client.job(self._job_id)
            raise HecopipeError(f"{describe(error)}. {resume_hint(job)}") from error
        self._delete_if_void(job)
        self._follower.finish(job)

    def run_until_checked(self) -> str:
        def is_checked(job: JobStatus) -> bool:
            waits_for_another = job.state is JobState.QUEUED and job.detail != ""
            return waits_for_another or job.state > JobState.CHECKING

        job = self._follower.follow(is_checked)
        if job.state in (JobState.FAILED, JobState.STOPPED):
            self._delete_if_void(job)
            self._follower.finish(job)
        return job.id

    def _submit(self, record: RunRecord, request: JobRequest) -> None:
        replaced = self._folder.own_jobs
        if replaced:
            self._stop_replaced(replaced)
        # First, so that no job is left without its folder.
        self._folder.write_record(replace(record, replaces=replaced[-1] if replaced else ""))
        try:
            self.client.submit(self._job_id, request)
        except HecopipeError:
            self.withdraw()
            raise

    def _stop_replaced(self, jobs: Sequence[str]) -> None:
        """Or the new job would wait for them."""
        assert self._earlier is not None
        for job in jobs:
            try:
                self.client.stop(job)
            except NotFoundError:
                if there := self._earlier.options.get("scheduler"):
                    self._observer.say(f"the earlier run's job {job} is left as it is at {there}")

    def _resume(self, record: RunRecord, request: JobRequest) -> None:
        assert self._earlier is not None
        try:
            self.client.resume(self._job_id, request)
        except NotFoundError:
            there = self._earlier.options.get("scheduler")
            if there == record.options.get("scheduler"):
                cause = "It was deleted, or never arrived: start again with --overwrite"
            else:
                cause = f"Resume it {f'with --scheduler {there}' if there else 'as a local run'}"
            raise InputError(f"the scheduler has no job {self._job_id}. {cause}") from None
        self._folder.write_record(replace(record, replaces=self._earlier.replaces))

    def _see(self, job: JobStatus) -> bool:
        self._on_status(job)
        return False

    def _delete_if_void(self, job: JobStatus) -> bool:
        if job.bad_input and not self._is_new:  # options that were refused are not remembered
            self._folder.write_record(self._earlier)
        if is_void := job.state is not JobState.DONE and self.withdraw():
            self.client.discard(job.id)
        return is_void
