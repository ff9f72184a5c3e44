"""The client's side of a training run: uploading, submitting or resuming, and following."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hecopipe.client.following import Follower, Observer
from hecopipe.client.inputs import Inputs
from hecopipe.client.local_cluster import Local, LocalCluster
from hecopipe.client.options import RunOptions
from hecopipe.client.run_folder import RunFolder, RunRecord
from hecopipe.client.samples import ask_samples
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.client.submission import Submission
from hecopipe.core.errors import InputError, describe
from hecopipe.emulator.rate import Rate
from hecopipe.rpc.address import Address
from hecopipe.schema.request import JobRequest
from hecopipe.schema.serve_spec import ServeSpec
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import AWAITS_UPLOAD, JobStatus

LOCAL_STAGES = 4

OpenDashboard = Callable[[Observer, Address], AbstractContextManager[object]]


@dataclass(frozen=True)
class Run:
    options: RunOptions
    saved_options: Mapping[str, Any]  # stored, so that --resume need not repeat them
    inputs: Inputs
    spec: TrainSpec
    where: Address | Local
    dashboard: OpenDashboard | None


def train(run: Run, observer: Observer) -> dict[str, Any]:
    """Run a job to its end, and return its summary. Ctrl-C saves a checkpoint first."""
    with RunFolder(run.options.out) as folder:
        request = _request(run)
        if _has_nothing_to_do(run, folder):
            assert folder.record is not None
            if earlier := folder.record.request:
                request.check_resumes(earlier)
            observer.say("this run is complete already")
        else:
            with _submitted(run, folder, observer) as job:
                job.run_to_end()
                serving = ServeSpec(frozen=request.spec.frozen, carrier=request.spec.carrier)
                ask_samples(folder.path, run.options.samples, serving, job.client, observer.say)
        scenario = run.where.scenario if isinstance(run.where, Local) else None
        return _report(folder, scenario.rate if scenario else None, observer)


def detach(run: Run, observer: Observer) -> str:
    """Submit a job, and return its id once its input is checked or it is queued behind another."""
    with RunFolder(run.options.out) as folder:
        if _has_nothing_to_do(run, folder):
            raise InputError(f"the run in {folder.path} is complete: there is nothing to resume")
        with _submitted(run, folder, observer) as submission:
            return submission.run_until_checked()


def attach(
    address: Address,
    record: RunRecord,
    out: Path,
    observer: Observer,
    *,
    overwrite: bool,
    samples: int = 0,
) -> dict[str, Any]:
    """Follow a job to its end, and return its summary. Ctrl-C leaves the job running."""
    with RunFolder(out) as folder, closing(SchedulerClient(address, say=observer.say)) as client:
        is_own = folder.record is not None and folder.record.job == record.job
        if is_own and folder.is_complete:
            return _report(folder, None, observer)
        if not (is_own or overwrite):
            folder.refuse_earlier_run()
        client.job(record.job)
        if not is_own:
            for job in folder.own_jobs:
                observer.say(f"the earlier run's job {job} is left as it is")
            folder.write_record(record)
        follower = Follower(client, record.job, folder, observer)
        follower.finish(follower.follow())
        if samples:
            serving = ServeSpec(frozen=folder.read_summary()["spec"]["frozen"])
            ask_samples(out, samples, serving, client, observer.say)
        return _report(folder, None, observer)


def _has_nothing_to_do(run: Run, folder: RunFolder) -> bool:
    return run.options.resume and folder.is_complete and not run.inputs.origin.lengthens


@contextmanager
def _submitted(run: Run, folder: RunFolder, observer: Observer) -> Iterator[Submission]:
    request, resumes, origin = _request(run), run.options.resume, run.inputs.origin
    if not (resumes or run.options.overwrite):
        folder.refuse_earlier_run()
    if resumes and folder.record and (earlier := folder.record.request):  # before any upload
        same = replace(earlier, model=request.model, start=request.start)
        request.check_resumes(same if origin.lengthens else earlier)
    if origin.remark:
        observer.say(origin.remark)
    with ExitStack() as stack:
        cluster = None
        if isinstance(run.where, Local):
            cluster = LocalCluster(run.where, request.spec, folder, origin.folder, observer.say)
            stack.callback(cluster.close)
            client = SchedulerClient(address := cluster.start_scheduler(), cluster.check)
            cluster.on_exit = client.close  # which ends the wait for the job
        else:
            client = SchedulerClient(address := run.where, say=observer.say)
        stack.callback(client.close)
        if run.dashboard and run.options.dashboard:
            stack.enter_context(run.dashboard(observer, address))
        submission = Submission(client, folder, observer, resumes=resumes and not origin.lengthens)
        upload = partial(
            client.upload, run.inputs.paths, partial(observer.on_transfer, "uploading")
        )
        submission.on_status = cluster.follow if cluster else partial(_upload_if_asked, upload)
        client.patience_s = request.spec.wait_seconds or math.inf
        try:
            for job in client.status().jobs:
                if cluster and job.id not in folder.own_jobs:  # left by a run that never began
                    client.discard(job.id)
                elif cluster:  # or the scheduler would continue it with its old options
                    client.stop(job.id)
            upload()
            submission.send(request, run.saved_options)
            yield submission
        except Exception:
            if cluster and cluster.failure:
                submission.withdraw()
                raise cluster.failure from None
            raise


def _upload_if_asked(upload: Callable[[], None], job: JobStatus) -> None:
    if job.detail.endswith(AWAITS_UPLOAD):
        upload()


def _request(run: Run) -> JobRequest:
    spec = run.spec
    if isinstance(run.where, Local):
        if spec.workers is None:
            spec = spec.model_copy(update={"stages": spec.wanted_stages or LOCAL_STAGES})
        if spec.carrier == "auto":
            spec = spec.model_copy(update={"carrier": run.where.carrier})
    return run.inputs.request(spec)


def _report(folder: RunFolder, rate: Rate | None, observer: Observer) -> dict[str, Any]:
    summary = folder.read_summary()
    try:
        from hecopipe.client.report import write_report  # matplotlib is slow to import

        write_report(folder.path, summary, rate)
    except (KeyboardInterrupt, OSError) as error:
        observer.say(f"the model is saved, but the report is not written ({describe(error)})")
    return summary
