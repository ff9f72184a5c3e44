"""A job that this client owns: it submits or resumes the job, and stops it on Ctrl-C."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
        self, client: SchedulerClient, folder: RunFolder, observer: Observer, *, resumes: bool
    ) -> None:
        self.client, self._folder, self._observer = client, folder, observer
        self._earlier = folder.record
        self.on_status: Callable[[JobStatus], None] = lambda _: None
        self._is_new = not resumes
        self._job_id = self._earlier.job if self._earlier and resumes else new_job_id()
        self._follower = Follower(client, self._job_id, folder, observer)

    def send(self, request: JobRequest, options: Mapping[str, Any]) -> None:
        record = RunRecord(self._job_id, dict(options), request)
        if request.start and request.start.earlier and self._earlier:
            record = replace(record, lengthens=self._earlier.lengthens or self._earlier)
        (self._submit if self._is_new else self._resume)(record, request)

    def withdraw(self) -> bool:
        """If the job is new and has taken no step, restore the folder's record and return True."""
        if is_unstarted := self._is_new and not self._folder.last_step:
            self._folder.write_record(self._earlier)
        return is_unstarted

    def run_to_end(self) -> None:
        try:
            job = self._follower.follow(self.on_status)
        except KeyboardInterrupt:
            self._observer.say("stopping, after a checkpoint; another Ctrl-C does not wait for it")
            self.client.stop(self._job_id)
            job = self._follower.follow(self.on_status)
            if job.state is JobState.STOPPED:
                is_unstarted = self._delete_if_unstarted(job)
                hint = " before its first step" if is_unstarted else f". {resume_hint(job)}"
                raise KeyboardInterrupt(f"the job is stopped{hint}") from None
        except OSError as error:
            self.client.stop(self._job_id)
            job = self.client.job(self._job_id)
            raise HecopipeError(f"{describe(error)}. {resume_hint(job)}") from error
        self._delete_if_unstarted(job)
        self._follower.finish(job, self.on_status)

    def run_until_checked(self) -> str:
        def is_checked(job: JobStatus) -> bool:
            waits_for_another = job.state is JobState.QUEUED and job.detail != ""
            return waits_for_another or job.state > JobState.CHECKING

        job = self._follower.follow(is_checked)
        if job.state in (JobState.FAILED, JobState.STOPPED):
            self._delete_if_unstarted(job)
            self._follower.finish(job)
        return job.id

    def _submit(self, record: RunRecord, request: JobRequest) -> None:
        replaced = self._folder.own_jobs
        for job in replaced:  # or the new job would wait for them
            try:
                self.client.stop(job)
            except NotFoundError:
                if self._earlier and _place_of(self._earlier):
                    there = self._earlier.options.get("scheduler") or "its cluster"
                    self._observer.say(f"the earlier run's job {job} is left as it is at {there}")
        # The record comes first, so that no job exists without its folder.
        self._folder.write_record(replace(record, replaces=replaced[-1] if replaced else ""))
        try:
            self.client.submit(self._job_id, request)
        except HecopipeError:
            self.withdraw()
            raise

    def _resume(self, record: RunRecord, request: JobRequest) -> None:
        assert self._earlier is not None
        try:
            self.client.resume(self._job_id, request)
        except NotFoundError:
            there = _place_of(self._earlier)
            if there and there == _place_of(record) and not self.client.status().nodes:
                cause = "If it has just taken over, try again once the nodes are there"
            elif there == _place_of(record) and record.lengthens:
                self._folder.write_record(record.lengthens)
                cause = "The run is as it was before it was lengthened: give --steps again"
            elif there == _place_of(record):
                cause = "It was deleted, or never arrived: start again with --overwrite"
            else:
                cause = f"Resume it {f'with {there}' if there else 'as a local run'}"
            raise InputError(f"the scheduler has no job {self._job_id}. {cause}") from None
        self._folder.write_record(replace(record, replaces=self._earlier.replaces))

    def _delete_if_unstarted(self, job: JobStatus) -> bool:
        if job.bad_input and not self._is_new:  # options that were refused are not remembered
            self._folder.write_record(self._earlier)
        if is_unstarted := job.state is not JobState.DONE and self.withdraw():
            self.client.discard(job.id)
        return is_unstarted


def _place_of(record: RunRecord) -> str:
    """Return the flag that names a run's cluster, or "" for a local run."""
    if scheduler := record.options.get("scheduler"):
        return f"--scheduler {scheduler}"
    return "--cluster" if record.options.get("cluster") else ""
