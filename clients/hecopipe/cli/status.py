"""The `hecopipe status` command."""

from __future__ import annotations

import json
import sys
import time
from contextlib import suppress
from typing import Annotated, Any, NoReturn

from hecopipe import client
from hecopipe.cli import options as shared
from hecopipe.cli.jobs import job_as_json, jobs_table
from hecopipe.cli.options import flag
from hecopipe.cli.terminal import printable, table
from hecopipe.core.errors import InputError
from hecopipe.schema.status import ClusterStatus, JobStatus, Pace, duration

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_NO_ANSWER = "the scheduler does not answer"


def status(
    scheduler: shared.SchedulerAddress = None,
    as_json: shared.Json = False,
    watch: Annotated[
        bool, flag("watch", "Refresh every second until Ctrl-C; with --json, print JSON Lines.")
    ] = False,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Show a cluster's nodes, links and jobs."""
    with client.connect(scheduler, certs=certs, insecure=insecure, state=state) as connected:
        cluster = connected.status()
        if not watch:
            print(json.dumps(_as_json(cluster), indent=2) if as_json else _as_tables(cluster))
            return
        with suppress(KeyboardInterrupt):
            _watch(connected, as_json)


def _watch(connected: client.Cluster, as_json: bool) -> NoReturn:
    while True:
        try:
            cluster = connected.status()
            text = json.dumps(_as_json(cluster)) if as_json else _as_tables(cluster)
        except InputError:
            text = json.dumps({"error": _NO_ANSWER}) if as_json else _NO_ANSWER
        if not as_json:
            text = (_CLEAR_SCREEN if sys.stdout.isatty() else "\n") + text
        print(text, flush=True)
        time.sleep(1)


def _as_json(cluster: ClusterStatus) -> dict[str, Any]:
    from hecopipe.rpc.convert import to_fields

    nodes = [
        to_fields(node.info)
        | {
            "state": node.state,
            "silent_s": node.silent_s,
            "layers": cluster.layers_of(node.info.name),
        }
        for node in cluster.nodes
    ]
    jobs = {name: [*map(job_as_json, getattr(cluster, name))] for name in ("jobs", "deleted_jobs")}
    return {**to_fields(cluster), "nodes": nodes, **jobs}


def _as_tables(cluster: ClusterStatus) -> str:
    nodes = [
        (n.info.name, n.info.address, n.info.device, n.state, cluster.layers_of(n.info.name))
        for n in cluster.nodes
    ]
    pace = cluster.pace or Pace("")
    links = [
        (
            f"{sender} > {link.peer}",
            link.carrier,
            f"{link.rate_mbit:.1f}" if link.rate_mbit else "",  # 0 is not yet measured
            f"{link.rtt_s * 1e3:.0f} ms",
            f"{link.loss:.1%}",
            f"{link.queue_bytes / 1e3:,.0f} kB",
            ", ".join(
                f"{f.bits:.1f}" for f in pace.flows if (f.sender, f.peer) == (sender, link.peer)
            ),
        )
        for sender, link in sorted(cluster.links, key=lambda each: (each[0], each[1].peer))
    ]
    tables = [
        table(("NODE", "ADDRESS", "DEVICE", "STATE", "LAYERS"), nodes) or "No nodes.",
        table(("LINK", "CARRIER", "MBIT/S", "ROUND TRIP", "LOSS", "QUEUE", "BITS"), links),
        jobs_table(cluster.jobs),
        printable(f"What holds job {pace.job_id} back: {pace.cause}") if pace.nodes else "",
        *(_work_at_risk(job) for job in cluster.jobs if job.step and not job.state.is_final),
    ]
    return "\n\n".join(filter(None, tables))


def _work_at_risk(job: JobStatus) -> str:
    def cost(step: int, seconds: float) -> str:
        steps = max(0, job.step - step)
        return f"{steps:,} step{'s' * (steps != 1)} ({duration(seconds)})"

    now = job.exposure
    restart, loss = cost(now.checkpoint_step, now.restart_s), cost(now.replica_step, now.loss_s)
    steps = max(0, job.step - now.mirror_step)
    return (
        f"A restart would now cost job {job.id} {restart}, and a lost node {loss}. "
        f"The scheduler's disk would cost it {steps:,} step{'s' * (steps != 1)}."
    )
