"""The queue of jobs, and each one's course from submission to results."""

from __future__ import annotations

import asyncio
import json
import logging
import secrets
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.errors import HecopipeError, InputError, describe
from hecopipe.files import FileRef, FileStore
from hecopipe.link.endpoint import Endpoint
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler import model_source
from hecopipe.scheduler.job import Job, JobRequest
from hecopipe.scheduler.pipeline_run import PipelineRun, Trained
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.status import JobState, JobStatus
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.scheduler.workload import Workload

log = logging.getLogger(__name__)


class Jobs:
    def __init__(
        self, folder: Path, store: FileStore, registry: Registry, endpoint: Endpoint
    ) -> None:
        self._folder, self._store = folder, store
        self._registry, self._endpoint = registry, endpoint
        self._compute = ComputeThread()
        self._turn = asyncio.Lock()
        self._jobs: dict[str, Job] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def submit(self, request: JobRequest) -> Job:
        job_id = secrets.token_hex(4)
        job = Job(job_id, request, self._folder / job_id)
        job.folder.mkdir(parents=True)
        if self._turn.locked():
            job.enter(JobState.QUEUED, "waiting for another job to end")
        self._jobs[job_id] = job
        self._tasks[job_id] = asyncio.create_task(self._run_in_turn(job))
        return job

    def get(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise NotFoundError(f"the scheduler knows no job {job_id!r}; has it restarted?")
        return self._jobs[job_id]

    def status(self) -> tuple[JobStatus, ...]:
        return tuple(job.status for job in self._jobs.values())

    async def stop(self, job_id: str) -> None:
        job, task = self.get(job_id), self._tasks[job_id]
        task.cancel()
        await asyncio.wait([task])
        if not job.status.state.is_final:
            job.enter(JobState.STOPPED, "the job was stopped")

    async def stop_all(self) -> None:
        for job_id in reversed(list(self._jobs)):
            await self.stop(job_id)

    async def delete(self, job_id: str) -> None:
        job = self.get(job_id)
        if not job.status.state.is_final:
            raise HecopipeError(f"job {job_id} is still running: stop it first")
        del self._jobs[job_id], self._tasks[job_id]
        await asyncio.to_thread(shutil.rmtree, job.folder, ignore_errors=True)

    async def _run_in_turn(self, job: Job) -> None:
        try:
            async with self._turn:
                results = await self._run(job)
        except Exception as error:
            if not isinstance(error, HecopipeError):
                log.exception("job %s failed", job.status.id)
            job.enter(JobState.FAILED, describe(error), bad_input=isinstance(error, InputError))
        else:
            job.enter(JobState.DONE, results=results)

    async def _run(self, job: Job) -> tuple[FileRef, ...]:
        call, model = self._compute.call, job.request.model
        job.enter(JobState.CHECKING, "checking the model and reading the data")
        folder = await call(lambda: model_source.settings_folder(model, self._store, job.folder))
        workload = await call(lambda: self._read_workload(job, folder))

        job.enter(JobState.PREPARING, "checking the architecture", steps=workload.steps)
        await call(workload.check_architecture)
        job.enter(JobState.PREPARING, "getting the model's weights")
        complete = await call(lambda: model_source.complete(model, folder))

        members = await self._take_nodes(job, workload.blocks)
        run = PipelineRun(job, workload, complete, members, self._endpoint)
        trained = await run.run(self._registry)

        job.enter(JobState.EXPORTING, "writing the model")
        return await call(lambda: _write_results(workload, trained, job.results_folder))

    def _read_workload(self, job: Job, model_folder: Path) -> Workload:
        from hecopipe.scheduler.workload import Workload

        return Workload(job, model_folder, self._store)

    async def _take_nodes(self, job: Job, most: int) -> list[Member]:
        wanted = job.request.spec.wanted_stages

        def on_wait(idle: int) -> None:
            job.enter(JobState.WAITING, f"waiting for nodes: {idle} of {wanted or 1} are here")

        idle = await self._registry.wait_for_idle(wanted or 1, on_wait)
        return idle[: wanted or most]


def _write_results(workload: Workload, trained: Trained, out: Path) -> tuple[FileRef, ...]:
    workload.export(trained.spec, trained.plan, trained.files, out)
    (out / "summary.json").write_text(json.dumps(trained.summary, indent=2) + "\n")
    paths = sorted(path for path in out.rglob("*") if path.is_file())
    return tuple(FileRef.of(path, path.relative_to(out).as_posix()) for path in paths)
