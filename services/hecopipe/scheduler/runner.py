"""One job's course, from checking its input to writing its results."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hecopipe.checkpoint.vault import Vault
from hecopipe.files import FileRef, FileStore, sync_folder
from hecopipe.link.endpoint import Endpoint
from hecopipe.model_files import ModelRef
from hecopipe.scheduler import model_source
from hecopipe.scheduler.coded.course import prepare_course
from hecopipe.scheduler.coded.run import CodedRun
from hecopipe.scheduler.foresight import choose_layout
from hecopipe.scheduler.history import Trained
from hecopipe.scheduler.job import Job, check_length
from hecopipe.scheduler.paths import warn_of_paths
from hecopipe.scheduler.pipeline_run import PipelineRun
from hecopipe.scheduler.planning import Planning
from hecopipe.scheduler.registry import NodeLostError, Registry
from hecopipe.scheduler.roster import MOST_DEATHS, failed_too_often
from hecopipe.scheduler.tasks import unless
from hecopipe.scheduler.workload import Workload, read_workload
from hecopipe.status import JobState
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.scheduler.text_workload import TextWorkload


class Runner:
    def __init__(
        self,
        state: Path,
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
    ) -> None:
        self._store, self.vault, self._token_cache = store, Vault(state), state / "tokens"
        self._registry, self._endpoint = registry, endpoint
        self._compute = compute

    async def run(self, job: Job) -> tuple[FileRef, ...]:
        between_nodes = not job.spec.workers
        warnings = warn_of_paths(
            self._registry, self._endpoint, job.note, between_nodes=between_nodes
        )
        return await unless(self._run(job), warnings)

    async def _run(self, job: Job) -> tuple[FileRef, ...]:
        """Each time from the request: all that a job keeps between runs is its checkpoints."""
        call, model = self._compute.call, job.request.model
        job.enter(JobState.CHECKING, "checking the model and reading the data")
        await call(lambda: _make_empty(job.folder))
        folder = await call(lambda: model_source.settings_folder(model, self._store, job.folder))
        workload = await call(lambda: read_workload(job, folder, self._store, self._token_cache))
        check_length(workload.steps, job.totals.steps)
        _pass_on_remarks(workload, job)

        job.enter(JobState.PREPARING, "checking the architecture", steps=workload.steps)
        await call(workload.check_architecture)
        job.enter(JobState.PREPARING, "getting the model's weights")
        complete = await call(lambda: model_source.complete(model, folder))
        await job.pin_revision(complete.revision)
        await call(workload.study_weights)
        _pass_on_remarks(workload, job)
        job.totals.recipe = workload.recipe

        trained = await self._train(job, workload, complete)
        job.enter(JobState.EXPORTING, "writing the model")
        return await call(lambda: _write_results(trained, job.results_folder))

    async def _train(self, job: Job, workload: Workload, model: ModelRef) -> Trained:
        registry, endpoint, compute = self._registry, self._endpoint, self._compute
        if not job.request.spec.workers:
            text = cast("TextWorkload", workload)
            planning = Planning(text.model, text.spec, job.totals, text.mean_row / text.seq_len)
            for attempt in range(1, MOST_DEATHS + 1):
                try:
                    if not (job.spec.has_layout or job.has_trained):
                        await choose_layout(job, planning, len(text.train), registry, endpoint)
                except NodeLostError as error:
                    if attempt == MOST_DEATHS:
                        raise failed_too_often(error) from None
            if not job.spec.workers:
                return await PipelineRun(job, text, model, planning, registry, endpoint).run()
            workload.spec = workload.spec.model_copy(update=job.totals.layout)
        job.enter(JobState.PREPARING, "loading the weights and partitioning the data")
        course = await compute.call(lambda: prepare_course(job, workload, model))
        return await CodedRun(job, course, registry, endpoint, compute).run()


def _pass_on_remarks(workload: Workload, job: Job) -> None:
    for remark in () if job.has_trained else workload.remarks:
        job.note(remark)
    workload.remarks.clear()


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _write_results(trained: Trained, out: Path) -> tuple[FileRef, ...]:
    trained.export(out)
    (out / "summary.json").write_text(json.dumps(trained.summary, indent=2) + "\n")
    sync_folder(out)  # the checkpoints go next
    paths = sorted(path for path in out.rglob("*") if path.is_file())
    return tuple(FileRef.of(path, path.relative_to(out).as_posix()) for path in paths)
