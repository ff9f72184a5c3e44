"""The `hecopipe jobs`, `attach` and `stop` commands."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from hecopipe import client
from hecopipe.cli import options as shared
from hecopipe.cli.options import argument, env_option, flag, option
from hecopipe.cli.outcome import interruptible, print_summary
from hecopipe.cli.terminal import table
from hecopipe.core.errors import InputError
from hecopipe.schema.status import JobState, JobStatus


def jobs(
    scheduler: shared.SchedulerAddress = None,
    as_json: shared.Json = False,
    delete: Annotated[
        list[str] | None, option("First delete this ended job and its checkpoints.", "JOB")
    ] = None,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """List a scheduler's jobs. A job stays until its results are fetched or it is deleted."""
    with client.connect(scheduler, certs=certs, insecure=insecure, state=state) as cluster:
        for job_id in delete or ():
            cluster.job(job_id).delete()
            print(f"deleted job {job_id}", file=sys.stderr)
        found = cluster.status().jobs
    print(json.dumps(list(map(job_as_json, found)), indent=2) if as_json else jobs_table(found))


def stop(
    job: Annotated[
        str | None, argument("Stop the job with this id.", "JOB", "the only unfinished job")
    ] = None,
    scheduler: shared.SchedulerAddress = None,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Save a checkpoint and stop a job. `hecopipe train --resume` continues it."""
    with client.connect(scheduler, certs=certs, insecure=insecure, state=state) as cluster:
        running = [each.id for each in cluster.status().jobs if not each.state.is_final]
        if job is None and len(running) != 1:
            several = f"several jobs have not ended, so name the job: {', '.join(running)}"
            raise InputError(several if running else "no job runs: see `hecopipe jobs`")
        chosen = cluster.job(job or running[0])
        if chosen.status().state in (JobState.TRAINING, JobState.EVALUATING):
            print("stopping, after a checkpoint", file=sys.stderr, flush=True)
        chosen.stop()
        print(jobs_table([each for each in cluster.status().jobs if each.id == chosen.id]))


def attach(
    out: Annotated[Path, option("Write the results to this folder.", "DIR")],
    job: Annotated[
        str | None, argument("Follow the job with this id.", "JOB", "that of the run in --out")
    ] = None,
    scheduler: Annotated[
        str | None,
        env_option("scheduler", "Use this scheduler.", "HOST:PORT", "that of the run in --out"),
    ] = None,
    overwrite: Annotated[bool, flag("overwrite", "Replace another run in --out.")] = False,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Follow a job on a cluster, and fetch its results. Ctrl-C leaves it running."""
    from hecopipe.cli.progress import ProgressDisplay
    from hecopipe.client.locating import find_scheduler
    from hecopipe.client.options import options_to_save, overlay
    from hecopipe.client.run_folder import RunRecord
    from hecopipe.client.samples import DEFAULT_SAMPLES
    from hecopipe.client.training import attach as attach_run
    from hecopipe.data.image_files import is_packed_images

    record = RunRecord.read(out)
    if job and (record is None or record.job != job):
        record = RunRecord(job)
    elif record is None:
        raise InputError(f"{out} holds no run: name a job, from `hecopipe jobs`")
    elif not record.options.keys() & {"scheduler", "cluster"}:
        raise InputError(f"{out} holds a local run: go on with `hecopipe train --resume`")
    given = {"scheduler": scheduler, "certs": certs, "insecure": insecure, "state": state}
    options = overlay(record.options, {name: value for name, value in given.items() if value})
    folder, own = (Path(options[n]) if options.get(n) else None for n in ("certs", "state"))
    where = options.get("scheduler"), folder, bool(options.get("insecure")), own
    address = find_scheduler(*where, needs_membership=bool(options.get("cluster")))
    place = {"cluster": True} if address.relocate else {"scheduler": str(address)}
    options = options_to_save(place | options)
    unit = "images" if record.request and is_packed_images(record.request.data.name) else "tokens"
    record, samples = RunRecord(record.job, options), options.get("samples", DEFAULT_SAMPLES)
    with interruptible("the job goes on"), closing(ProgressDisplay(unit)) as display:
        summary = attach_run(address, record, out, display, overwrite=overwrite, samples=samples)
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
            f"waiting for {job.waits_for}" if job.waits_for else job.detail,
        )
        for job in jobs
    ]
    return table(("JOB", "MODEL", "STATE", "STEP", "CHECKPOINT", "DETAIL"), rows) or "No jobs."
