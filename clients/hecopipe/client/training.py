"""A training run from the client's side: upload, submit or resume, follow, and stop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hecopipe.client.following import Follower, Observer
from hecopipe.client.inputs import Inputs
from hecopipe.client.local_cluster import Local, LocalCluster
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

LOCAL_STAGES = 4

Start = Literal["new", "overwrite", "resume"]


@dataclass(frozen=True)
class Run:
    inputs: Inputs
    spec: TrainSpec
    where: Address | Local
    out: Path
    options: Mapping[str, Any]  # what `--resume` need not be told again
    start: Start = "new"
    # Open for as long as the run's scheduler, whose address it gets, is in use.
    beside: Callable[[Address], AbstractContextManager[object]] = nullcontext
    samples: int = 0  # how many of its prompts the result is asked


def train(run: Run, observer: Observer) -> dict[str, Any]:
    """Run a job to its end, and return its summary. Ctrl-C saves a checkpoint first."""
    with _opened(run.out) as folder:
        scenario = run.where.scenario if isinstance(run.where, Local) else None
        if run.start == "resume" and folder.record and folder.record.is_complete:
            if earlier := folder.record.request:
                _request(run).check_resumes(earlier)
                _request(run).check_asks_no_more(earlier)
            observer.say("this run is complete already")
        else:
            with _submitted(run, folder, observer) as submission:
                submission.run_to_end()
                spec = _request(run).spec
                serving = ServeSpec(frozen=spec.frozen, carrier=spec.carrier)
                ask_samples(run.out, run.samples, serving, submission.client, observer.say)
        return _report(folder, scenario.rate if scenario else None, observer)


def detach(run: Run, observer: Observer) -> str:
    """Returns the job's id, once its input is checked or it waits behind another."""
    with _opened(run.out) as folder:
        if run.start == "resume" and folder.record and folder.record.is_complete:
            raise InputError(f"the run in {run.out} is complete")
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
    """Follow a job to its end. Ctrl-C leaves it running."""
    with _opened(out) as folder, closing(SchedulerClient(address, say=observer.say)) as client:
        is_own = folder.record is not None and folder.record.job == record.job
        if is_own and folder.record and folder.record.is_complete:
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


@contextmanager
def _opened(out: Path) -> Iterator[RunFolder]:
    folder, refused = RunFolder(out), False
    try:
        yield folder
    except InputError:
        refused = True
        raise
    finally:
        folder.close(refused=refused)


@contextmanager
def _submitted(run: Run, folder: RunFolder, observer: Observer) -> Iterator[Submission]:
    request, resumes = _request(run), run.start == "resume"
    if run.start == "new":
        folder.refuse_earlier_run()
    if resumes and folder.record and folder.record.request:  # before anything is uploaded
        request.check_resumes(folder.record.request)
    with ExitStack() as stack:
        cluster = None
        if isinstance(run.where, Local):
            cluster = LocalCluster(
                run.where, request.spec, folder, run.inputs.model_dir, observer.say
            )
            stack.callback(cluster.close)
            client = SchedulerClient(address := cluster.start_scheduler(), cluster.check)
            cluster.on_exit = client.close  # which ends the wait for the job
        else:
            client = SchedulerClient(address := run.where, say=observer.say)
        stack.callback(client.close)
        stack.enter_context(run.beside(address))
        on_status = cluster.follow if cluster else lambda _: None
        submission = Submission(client, folder, observer, on_status, resumes=resumes)
        try:
            for job in client.status().jobs:
                if cluster and job.id not in folder.own_jobs:  # left by a run that never began
                    client.discard(job.id)
                elif cluster:  # the scheduler would go on with it, and with its old options
                    client.stop(job.id)
            client.upload(run.inputs.paths, partial(observer.on_transfer, "uploading"))
            submission.send(request, run.options)
            yield submission
        except Exception:
            if cluster and cluster.failure:
                submission.withdraw()
                raise cluster.failure from None
            raise


def _request(run: Run) -> JobRequest:
    spec, inputs = run.spec, run.inputs
    if isinstance(run.where, Local):
        if spec.workers is None:
            spec = spec.model_copy(update={"stages": spec.wanted_stages or LOCAL_STAGES})
        if spec.carrier == "auto":
            spec = spec.model_copy(update={"carrier": run.where.carrier})
    return JobRequest(inputs.model, inputs.data, inputs.eval_data, spec)


def _report(folder: RunFolder, rate: Rate | None, observer: Observer) -> dict[str, Any]:
    summary = folder.read_summary()
    try:
        from hecopipe.client.report import write_report  # matplotlib is slow to import

        write_report(folder.path, summary, rate)
    except (KeyboardInterrupt, OSError) as error:
        observer.say(f"the model is whole, but the report is not written ({describe(error)})")
    return summary
