"""`hecopipe jobs`, `attach` and `stop`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe import client
from hecopipe.cli.options import CertsFolder, Insecure, SchedulerAddress, service_option
from hecopipe.cli.outcome import interruptible, print_summary
from hecopipe.cli.terminal import table
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Trust
from hecopipe.schema.status import JobState, JobStatus


def jobs(
    scheduler: SchedulerAddress = DEFAULT_SCHEDULER,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    delete: Annotated[
        list[str] | None,
        typer.Option(help="First delete this ended job, with its checkpoints.", metavar="JOB"),
    ] = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
) -> None:
    """List a scheduler's jobs. One stays until its results are fetched, or it is deleted."""
    with client.connect(scheduler, certs=certs, insecure=insecure) as cluster:
        for job_id in delete or ():
            cluster.job(job_id).delete()
            print(f"deleted job {job_id}", file=sys.stderr)
        found = cluster.status().jobs
    print(json.dumps(list(map(job_as_json, found)), indent=2) if as_json else jobs_table(found))


def stop(
    job: Annotated[
        str | None, typer.Argument(help="Its id.", show_default="the only one that has not ended")
    ] = None,
    scheduler: SchedulerAddress = DEFAULT_SCHEDULER,
    certs: CertsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Save a checkpoint and stop a job. `hecopipe train --resume` goes on with it."""
    with client.connect(scheduler, certs=certs, insecure=insecure) as cluster:
        running = [each.id for each in cluster.status().jobs if not each.state.is_final]
        if job is None and len(running) != 1:
            raise InputError(f"name the job: {', '.join(running)}" if running else "no job runs")
        if cluster.job(job := job or running[0]).status().state in (
            JobState.TRAINING,
            JobState.EVALUATING,
        ):
            print("stopping, after a checkpoint", file=sys.stderr, flush=True)
        cluster.job(job).stop()
        print(jobs_table([each for each in cluster.status().jobs if each.id == job]))


def attach(
    out: Annotated[Path, typer.Option(help="Where the results go.", metavar="DIR")],
    job: Annotated[
        str | None, typer.Argument(help="Its id.", show_default="that of the run in --out")
    ] = None,
    scheduler: Annotated[
        str | None,
        service_option(
            "scheduler",
            "Its address.",
            metavar="HOST:PORT",
            show_default="that of the run in --out",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run.")] = False,
    certs: CertsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Follow a job on a cluster, and fetch its results. Ctrl-C leaves it running."""
    from hecopipe.cli.progress import ProgressDisplay
    from hecopipe.client import training
    from hecopipe.client.options import worth_keeping
    from hecopipe.client.run_folder import RunRecord
    from hecopipe.client.samples import DEFAULT_SAMPLES
    from hecopipe.data.image_files import is_packed_images

    record = RunRecord.read(out)
    if job and (record is None or record.job != job):
        record = RunRecord(job, {"scheduler": DEFAULT_SCHEDULER})
    if record is None:
        raise InputError(f"{out} holds no run: name a job, from `hecopipe jobs`")
    given = {"scheduler": scheduler, "certs": certs, "insecure": insecure}
    options = record.options | worth_keeping({name: v for name, v in given.items() if v})
    if "scheduler" not in record.options:
        raise InputError(f"{out} holds a local run: go on with `hecopipe train --resume`")
    folder = Path(options["certs"]) if options.get("certs") else None
    address = Trust.of(folder, insecure=bool(options.get("insecure"))).parse(options["scheduler"])
    unit = "images" if record.request and is_packed_images(record.request.data.name) else "tokens"
    with interruptible("the job goes on"), closing(ProgressDisplay(unit)) as display:
        summary = training.attach(
            address,
            RunRecord(record.job, options),
            out,
            display,
            overwrite=overwrite,
            samples=options.get("samples", DEFAULT_SAMPLES),
        )
    print_summary(summary, out)


def job_as_json(job: JobStatus) -> dict[str, Any]:
    from hecopipe.rpc.convert import to_fields

    fields: dict[str, Any] = to_fields(job) | {"state": job.state.name.lower()}
    return fields


def jobs_table(jobs: Sequence[JobStatus]) -> str:
    rows = [
        (
            job.id,
            job.model,
            job.state.name.lower(),
            f"{job.step}/{job.steps}",
            "" if job.state is JobState.DONE else str(job.exposure.checkpoint_step or ""),
            job.detail,
        )
        for job in jobs
    ]
    return table(("JOB", "MODEL", "STATE", "STEP", "CHECKPOINT", "DETAIL"), rows) or "No jobs."
