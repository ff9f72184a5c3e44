"""Running one job, from checking its input to writing its results."""

from __future__ import annotations

import asyncio
import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import InputError
from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.link.endpoint import Endpoint
from hecopipe.scheduler.cluster.outages import OutageWatch
from hecopipe.scheduler.cluster.paths import warn_of_paths
from hecopipe.scheduler.cluster.registry import NodeLostError, NodeSilentError, Registry
from hecopipe.scheduler.mirroring.fetching import Fetcher
from hecopipe.scheduler.placement.layout_selection import choose_layout
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES, Supervisor, failed_too_often
from hecopipe.scheduler.state.job import Job, check_length
from hecopipe.scheduler.training.coded.server_sync import ServerSync
from hecopipe.scheduler.training.coded.setup import CodedSetup
from hecopipe.scheduler.training.coded.sync import GradientCodingSync
from hecopipe.scheduler.training.local.sync import LocalSetup, LocalStepsSync
from hecopipe.scheduler.training.pipelined.job import PipelineJob
from hecopipe.scheduler.training.trainer import Trained
from hecopipe.scheduler.training.worker_job import WorkerJob
from hecopipe.scheduler.workloads import model_source
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.status import JobState
from hecopipe.storage.files import FileRef, FileStore, sync_folder
from hecopipe.storage.model_files import read_config

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload


class Runner:
    def __init__(
        self,
        state: Path,
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
    ) -> None:
        self.checkpoint_store, self._token_cache = CheckpointStore(state), state / "tokens"
        self._store, self._compute = store, compute
        self._registry, self._endpoint = registry, endpoint

    async def run(self, job: Job) -> tuple[FileRef, ...]:
        warnings = warn_of_paths(job, self._registry, self._endpoint)
        return await run_guarded(self._run(job), warnings, OutageWatch(job, self._registry).run())

    async def merge(self, job: Job) -> tuple[FileRef, ...]:
        """Merge a done job's adapter here after all, and return its results with the model."""
        return await asyncio.to_thread(_merge, job, self._store)

    async def _run(self, job: Job) -> tuple[FileRef, ...]:
        """Run the job from its request. Only its checkpoints and totals last between runs."""
        call, model = self._compute.call, job.request.model
        fetcher = Fetcher(job, self._store, self._registry, self._endpoint)
        await fetcher.fetch_inputs()
        await fetcher.fetch_checkpoints()
        job.enter(JobState.CHECKING, "checking the model and reading the data")
        await call(lambda: _make_empty(job.folder))
        folder = await call(lambda: model_source.settings_folder(model, self._store, job.folder))
        workload = await call(lambda: _read_workload(job, folder, self._store, self._token_cache))
        check_length(workload.steps, job.totals.steps)
        if (earlier := workload.start.earlier) and workload.steps <= earlier.steps:
            raise InputError(f"the run has {earlier.steps:,} steps already: ask for more")
        _note_remarks(workload, job)

        job.enter(JobState.PREPARING, "checking the architecture", steps=workload.steps)
        await call(workload.check_architecture)
        job.enter(JobState.PREPARING, "getting the model's weights")
        complete = await call(lambda: model_source.complete(model, folder))
        await job.pin_revision(complete.revision)
        await call(lambda: workload.inspect_weights(complete))
        _note_remarks(workload, job)
        job.totals.recipe = workload.recipe

        trained = await self._train(job, workload)
        job.enter(JobState.EXPORTING, "writing the model")
        return await call(lambda: _write_results(trained, job.results_folder))

    async def _train(self, job: Job, workload: Workload) -> Trained:
        registry, endpoint, failures = self._registry, self._endpoint, 0
        supervisor = Supervisor(registry, endpoint, job.note)
        if not job.request.spec.workers:
            text = cast("TextWorkload", workload)
            fill = text.mean_row / text.seq_len
            narrower = text.model.narrower_forms(job.request.spec)
            planning = Planning(
                text.model, text.spec, job.totals, fill, steps=text.steps, narrower=narrower
            )
            while not (job.spec.has_layout or job.has_trained):
                try:
                    await choose_layout(job, planning, len(text.train), registry, endpoint)
                except NodeLostError as error:
                    failures += not isinstance(error, NodeSilentError)
                    if failures == MAX_FAILURES:
                        raise failed_too_often(error) from None
            text.use_frozen(planning.spec.frozen, job.note)
            if not job.spec.workers:
                return await PipelineJob(job, text, planning, supervisor).run()
            workload.spec = workload.spec.model_copy(update=job.totals.layout)
        job.enter(JobState.PREPARING, "loading the weights and partitioning the data")
        compute = self._compute
        sync: ServerSync
        if job.spec.local_steps:
            local = await compute.call(lambda: LocalSetup(workload))
            sync = LocalStepsSync(job, local, supervisor, compute)
        else:
            coded = await compute.call(lambda: CodedSetup(job, workload))
            sync = GradientCodingSync(job, coded, supervisor, compute)
        return await WorkerJob(job, sync, supervisor, compute).run()


def _read_workload(job: Job, model_folder: Path, store: FileStore, token_cache: Path) -> Workload:
    from hecopipe.model.config import is_classifier

    config_json = read_config(model_folder, job.request.model.name)
    if is_classifier(config_json):
        from hecopipe.scheduler.workloads.images import ImageWorkload

        return ImageWorkload(job, model_folder, config_json, store)
    from hecopipe.scheduler.workloads.text import TextWorkload

    return TextWorkload(job, model_folder, config_json, store, token_cache)


def _note_remarks(workload: Workload, job: Job) -> None:
    for remark in () if job.has_trained else workload.remarks:
        job.note(remark)
    workload.remarks.clear()


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _write_results(trained: Trained, out: Path) -> tuple[FileRef, ...]:
    trained.export(out)
    (out / "summary.json").write_text(json.dumps(trained.summary, indent=2) + "\n")
    return _listed(out)


def _merge(job: Job, store: FileStore) -> tuple[FileRef, ...]:
    from hecopipe.model import merging

    out, model = job.results_folder, job.request.model
    with tempfile.TemporaryDirectory() as scratch:
        if model.files and not model_source.is_here(model, store):  # a lent folder may change
            raise InputError(
                f"{model.name} has changed or is gone, so nothing can be merged into it"
            )
        base = model_source.settings_folder(model, store, Path(scratch))
        model_source.complete(model, base)
        merging.write_merged(merging.read_plan(out), base, out / "adapter", out / "model")
    return _listed(out)


def _listed(out: Path) -> tuple[FileRef, ...]:
    sync_folder(out)  # the checkpoints are deleted next
    paths = sorted(path for path in out.rglob("*") if path.is_file())
    return tuple(FileRef.of(path, path.relative_to(out).as_posix()) for path in paths)
