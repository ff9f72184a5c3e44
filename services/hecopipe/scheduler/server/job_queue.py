"""The queue of jobs, which run one at a time: submitting, resuming, stopping and deleting them."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hecopipe.core.errors import HecopipeError, InputError, LimitError, describe, is_disk_full
from hecopipe.core.tasks import run_guarded
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.server.runner import Runner
from hecopipe.scheduler.state.job import Job, StopRequested, check_length
from hecopipe.scheduler.state.record import Chunk, Head, restore
from hecopipe.scheduler.state.store import JobStore, StoredJob
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.request import (
    JOB_ID_PATTERN,
    MERGE_FILE,
    JobRequest,
    has_merged_weights,
    new_job_id,
)
from hecopipe.schema.status import JobState, JobStatus

log = logging.getLogger(__name__)

MAX_UNFINISHED, MAX_KEPT, MAX_DELETED = 64, 1024, 20
_MAX_CRASHES = 5
_STOPPED = "the job was stopped"
# How long a job gets to finish its steps in flight, save and back up, before it is cancelled.
_STOP_TIMEOUT_S, _STOP_TIMEOUT_STEPS = 45.0, 6
_HAS_WORK_TO_SAVE = (JobState.TRAINING, JobState.EVALUATING, JobState.EXPORTING)


class JobQueue:
    def __init__(self, state: Path, runner: Runner, nodes_lock: asyncio.Lock) -> None:
        self._folder, self._runner, self._store = state / "jobs", runner, JobStore(state)
        self._nodes_lock = nodes_lock  # held by the job or the served model that has the nodes
        self._changing = asyncio.Lock()  # held while a job is added or removed
        self._merging = asyncio.Lock()
        self._jobs = {each.status.id: self._job(each) for each in self._store.found}
        self.deleted = {
            id_: self._jobs.pop(id_) for id_ in [*self._jobs] if id_ in self._store.deleted
        }
        found = [each.totals for each in self._store.found]
        self._began_empty, self._clusters = not found, {each.cluster for each in found} - {""}
        for totals in found:
            totals.cluster = totals.cluster or self._own_cluster()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._is_closing = False

    def restart_unfinished(self) -> None:
        """Queue the jobs that the scheduler's last process left unfinished."""
        for job in self._unfinished():
            self._restart(job, "the scheduler has restarted")

    @property
    def deleted_ids(self) -> Collection[str]:
        return self._store.deleted

    def is_of_this_cluster(self, cluster: str) -> bool:
        """A scheduler that began with no jobs takes over from any other."""
        return self._began_empty or cluster in self._clusters

    def is_behind(self, head: Head) -> bool:
        """Return whether a node's record of a job is later than this scheduler's."""
        job_id = head.status.id
        if (job := self._jobs.get(job_id)) is None:
            is_new = job_id not in self._store.deleted and len(self._jobs) < MAX_KEPT
            return is_new and bool(re.fullmatch(JOB_ID_PATTERN, job_id))
        # Once a job has gone on here, a record that has gone further is of a replaced scheduler.
        has_gone_on = job.last_step is not None or job.status.state is JobState.DONE
        if has_gone_on:
            return head.totals.submissions > job.totals.submissions
        return head.progress > job.head().progress

    async def adopt(self, head: Head, chunks: list[Chunk], node: str) -> None:
        """Take a job over from its record on a node."""
        async with self._changing:
            if self._is_closing or not self.is_behind(head):
                return
            if earlier := self._jobs.get(job_id := head.status.id):
                await self._cancel(earlier)
            stored, steps = restore(head, chunks)
            job = self._job(stored)
            await job.catalog.adopt(head.manifests, only_later=False)
            await self._store.replace(stored, steps)
            self._jobs.pop(job_id, None)
            self._jobs[job_id] = job
            self._clusters.add(job.totals.cluster)
            if earlier:
                earlier.on_replaced()
            news = f"this scheduler has taken the job over, from its record on node {node}"
            if job.status.state.is_final:
                job.note(news)
            else:
                self._restart(job, news)

    async def adopt_deletion(self, job_id: str, cluster: str) -> None:
        """Delete a job that another scheduler of this cluster has deleted."""
        self._clusters.add(cluster)  # so that the other one knows this one's jobs if it comes back
        if job := self._jobs.get(job_id):
            await self._cancel(job)
            self._end(job, JobState.STOPPED, "the job was deleted under another scheduler")
            await self.delete(job_id)
        elif job_id not in self._store.deleted:
            await self._store.delete(job_id, ())

    async def submit(self, request: JobRequest, job_id: str = "") -> Job:
        job_id = job_id or new_job_id()
        async with self._changing:
            if job_id in self._jobs and _is_same(self._jobs[job_id].request, request):
                return self._jobs[job_id]
            is_taken = job_id in self._jobs or job_id in self._store.deleted
            if is_taken or not re.fullmatch(JOB_ID_PATTERN, job_id):
                raise InputError(f"the job ID {job_id[:20]!r} is taken, or is not 8 hex digits")
            if len(self._jobs) >= MAX_KEPT:
                raise LimitError(f"the scheduler keeps {MAX_KEPT} jobs already: delete some")
            job = self._job(
                StoredJob(
                    request,
                    JobStatus(job_id, request.model.name),
                    Totals(cluster=self._own_cluster()),
                    [],
                )
            )
            await self._enqueue(job, request)
            return job

    async def resume(self, job_id: str, request: JobRequest) -> None:
        job = self.get(job_id)
        request.check_resumes(job.request)
        wants_stages = request.spec.wanted_stages or request.spec.pipeline
        if wants_stages and not request.spec.workers and job.has_trained and job.spec.workers:
            raise InputError("cannot resume: the run was on workers. Leave out --stages")
        async with self._changing:
            state = self.get(job_id).status.state
            if state is JobState.DONE:
                request.check_asks_no_more(job.request)
            elif state.is_final:
                check_length(request.spec.steps, job.catalog.furthest_step)
                model = replace(request.model, revision=job.request.model.revision)
                await self._enqueue(job, replace(request, model=model))
            elif job.request.spec != request.spec:
                raise InputError(f"job {job_id} is running with other options: stop it first")

    def find(self, job_id: str) -> Job | None:
        return self._jobs.get(job_id)

    def get(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise NotFoundError(f"the scheduler knows no job {job_id[:20]!r}: see `hecopipe jobs`")
        return self._jobs[job_id]

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def all(self) -> list[Job]:
        return list(self._jobs.values())

    async def stop(self, job_id: str) -> None:
        job = self.get(job_id)
        await self._halt(job)
        if self._is_closing and not job.status.state.is_final:  # it would go on after the restart
            self._end(job, JobState.STOPPED, _STOPPED)

    async def wind_down(self) -> None:
        """Save the running job and pause all jobs, which resume when the scheduler is back."""
        self._is_closing = True
        for job in reversed(self._unfinished()):
            await self._halt(job)

    async def close(self) -> None:
        self._is_closing = True
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._store.close()

    async def merge(self, job_id: str) -> None:
        """Add the merged model to the results of a job that left merging to its client."""
        async with self._merging:
            job = self.get(job_id)
            names = [file.name for file in job.status.results]
            if MERGE_FILE in names and not has_merged_weights(names):
                job.update(results=await self._runner.merge(job))
                await job.flush()

    async def delete(self, job_id: str) -> None:
        async with self._changing:
            job = self.get(job_id)
            if not job.status.state.is_final:
                raise HecopipeError(f"job {job_id} is still running: stop it first")
            # The files first, which makes room for the rest on a full disk.
            await job.catalog.clear()
            await asyncio.to_thread(shutil.rmtree, job.folder, ignore_errors=True)
            forgotten = [*self.deleted][: max(0, len(self.deleted) + 1 - MAX_DELETED)]
            await self._store.delete(job_id, forgotten)
            self.deleted = {id_: each for id_, each in self.deleted.items() if id_ not in forgotten}
            self.deleted[job_id] = self._jobs.pop(job_id)

    def _job(self, stored: StoredJob) -> Job:
        folder = self._folder / stored.status.id
        return Job(stored, self._store, self._runner.checkpoint_store, folder)

    def _own_cluster(self) -> str:
        self._clusters = self._clusters or {secrets.token_hex(8)}
        return min(self._clusters)

    def _restart(self, job: Job, news: str) -> None:
        if job.status.state is not JobState.QUEUED:
            job.totals.crashes += job.status.state is not JobState.WAITING
            job.totals.recoveries += 1
            job.note(news)
        if job.totals.crashes < _MAX_CRASHES:
            self._start(job)
        else:
            cause = f"the scheduler died {_MAX_CRASHES} times before the job gained a step"
            self._end(job, JobState.FAILED, f"{cause}: is it out of memory?")

    async def _cancel(self, job: Job) -> None:
        """End a job's task at once, and leave the job queued."""
        if task := self._tasks.pop(job.status.id, None):
            task.cancel()
            await asyncio.wait([task])
            job.enter(JobState.QUEUED)

    def _unfinished(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.status.state.is_final]

    async def _enqueue(self, job: Job, request: JobRequest) -> None:
        if len(self._unfinished()) >= MAX_UNFINISHED:
            raise LimitError(f"{MAX_UNFINISHED} jobs are waiting already: stop some, or wait")
        await job.enqueue(request)
        self._jobs.pop(job.status.id, None)
        self._jobs[job.status.id] = job
        if not self._is_closing:
            self._start(job)

    async def _halt(self, job: Job) -> None:
        if (task := self._tasks.get(job.status.id)) is None:
            return
        job.should_stop.set()
        if job.status.state in _HAS_WORK_TO_SAVE:
            cadence = job.cadence
            saving_s = _STOP_TIMEOUT_STEPS * cadence.step_s + 2 * cadence.write_s
            await asyncio.wait([task], timeout=_STOP_TIMEOUT_S + saving_s)
        task.cancel()
        await asyncio.wait([task])
        if self._tasks.get(job.status.id) is task:  # it never began
            self._end_stopped(job)

    def _start(self, job: Job) -> None:
        job.enter(JobState.QUEUED, "waiting for another job to end" if self._tasks else "")
        self._tasks[job.status.id] = asyncio.create_task(self._run_in_turn(job))

    async def _run_in_turn(self, job: Job) -> None:
        try:
            async with self._nodes_lock:
                results = await run_guarded(self._runner.run(job), job.store_failure.wait())
        except (StopRequested, asyncio.CancelledError):
            if job.status.id in self._tasks:
                self._end_stopped(job)
        except Exception as error:
            if not (isinstance(error, HecopipeError) or is_disk_full(error)):
                log.exception("job %s failed", job.status.id)
            job.update(bad_input=isinstance(error, InputError))
            self._end(job, JobState.FAILED, describe(error))
        else:
            job.update(results=results)
            self._end(job, JobState.DONE)
            # Its checkpoints stay until it is deleted, since only this disk has the results.
            with suppress(HecopipeError):
                await job.flush()

    def _end_stopped(self, job: Job) -> None:
        if self._is_closing:
            del self._tasks[job.status.id]
            job.enter(JobState.QUEUED, "the scheduler is shutting down; the job goes on after that")
        else:
            self._end(job, JobState.STOPPED, _STOPPED)

    def _end(self, job: Job, state: JobState, detail: str = "") -> None:
        self._tasks.pop(job.status.id, None)
        job.totals.last_step_at, job.totals.ended_at = 0.0, time.time()
        job.enter(state, detail)


def _is_same(known: JobRequest, request: JobRequest) -> bool:
    """Return whether the requests match but for the model's revision, which is filled in later."""
    unpinned = replace(known.model, revision=request.model.revision)
    return replace(known, model=unpinned) == request
