"""The dashboard's state, as the JSON that its page renders."""

from __future__ import annotations

import math
import socket
from typing import Any

from hecopipe.dashboard.follower import ClusterFollower, JobHistory, LinkHistory
from hecopipe.rpc.address import Address
from hecopipe.schema.status import ClusterStatus, LinkStats, NodeStatus, Pace

_MAX_POINTS = 300


def view(follower: ClusterFollower, scheduler: Address, chosen: str = "") -> dict[str, Any]:
    """Show the `chosen` job, or else the one that is running, or else the last."""
    cluster, jobs = follower.cluster, follower.jobs
    pace = cluster.pace or Pace("")
    job = jobs.get(chosen) or jobs.get(pace.job_id) or next(reversed(jobs.values()), None)
    running = next((each for each in cluster.jobs if each.id == pace.job_id), None)
    order = {name: index for index, name in enumerate(running.nodes if running else ())}
    nodes = sorted(cluster.nodes, key=lambda node: order.get(node.info.name, len(order)))
    links: list[dict[str, Any]] = [
        _link(sender, link, follower.links[sender, link.peer], pace)
        for sender, link in cluster.links
        if (sender, link.peer) in follower.links
    ]
    links.sort(key=lambda link: [order.get(link[end], -1) for end in ("sender", "peer")])
    return {
        "trouble": follower.trouble,
        "job": _job(job, pace) if job else None,
        "jobs": [_listed(each) for each in reversed(jobs.values())],
        "adding": _how_to_add(cluster, scheduler) if cluster.listen and not running else "",
        "nodes": [_node(node, cluster, pace) for node in nodes],
        # A pipeline's links to the scheduler carry little, and matter only when they fail.
        "links": [link for link in links if link["tensors"] or link["trouble"]],
    }


def _listed(job: JobHistory) -> dict[str, Any]:
    status, totals = job.status, job.totals
    exported = (each for each in totals.evaluations if each.step == totals.exported_step > 0)
    latest = next(exported, totals.evaluations[-1] if totals.evaluations else None)
    return {name: getattr(status, name) for name in ("id", "model", "data", "step", "steps")} | {
        "state": status.state.name.lower(),
        "eval_loss": latest.loss if latest else None,
    }


def _job(job: JobHistory, pace: Pace) -> dict[str, Any]:
    status, last, totals = job.status, job.last_step, job.totals
    is_running = pace.job_id == status.id and not status.state.is_final
    return _listed(job) | {
        "is_running": is_running,
        "has_ended": status.state.is_final,
        "cause": f"waiting for {status.waits_for}"
        if status.waits_for
        else pace.cause
        if is_running
        else status.detail,
        "tokens_per_s": pace.tokens_per_s if is_running else totals.tokens_per_s,
        "counts_images": totals.counts_images,
        "left_s": pace.left_s * is_running,
        "seconds": totals.seconds,
        "loss": last.loss if last else None,
        "losses": _downsample(job),
        "loss_name": totals.loss_name or "held-out loss",
        "evaluations": [(each.step, each.loss) for each in totals.evaluations],
        "exported_step": totals.exported_step,
        "precision": last.reason if last and is_running else "",
        "stragglers": last.stragglers if last and is_running else (),
        "at_risk_s": status.exposure.loss_s,
        "events": [{"time": time, "text": text} for time, text in reversed(job.events)],
    }


def _how_to_add(cluster: ClusterStatus, reached_at: Address) -> str:
    listen = Address.parse(cluster.listen, insecure=True)
    trust = "--certs DIR" if cluster.uses_certs else "--insecure"
    if listen.is_loopback:
        here = f"hecopipe node --scheduler {listen}" + f" {trust}" * cluster.uses_certs
        return (
            f"To add a node on the scheduler's machine, run `{here}`. For other devices, start "
            f"the scheduler with `--listen 0.0.0.0:{listen.port} --certs DIR`."
        )
    if listen.is_wildcard:
        listen = (
            Address(socket.gethostname(), reached_at.port) if reached_at.is_loopback else reached_at
        )
    command = f"hecopipe node --scheduler {listen} --listen 0.0.0.0:7471 {trust}"
    copy = ", where DIR is a copy of the cluster's certificates" * cluster.uses_certs
    return f"To add a device, run `{command}` on it{copy}."


def _node(node: NodeStatus, cluster: ClusterStatus, pace: Pace) -> dict[str, Any]:
    info = node.info
    own = next((each for each in pace.nodes if each.node == info.name), None)
    return {
        "name": info.name,
        "address": info.address,
        "device": info.device,
        "state": node.state,
        "layers": cluster.layers_of(info.name),
        "weight_bytes": info.weight_bytes,
        "busy_share": own.busy_share if own else None,
        "straggled_steps": own.straggled_steps if own else 0,
    }


def _link(sender: str, link: LinkStats, history: LinkHistory, pace: Pace) -> dict[str, Any]:
    flows = [each for each in pace.flows if (each.sender, each.peer) == (sender, link.peer)]
    fields = ("peer", "carrier", "rate_mbit", "rtt_s", "loss", "trouble")
    tensors = [{"kind": each.tensors, "bits": each.bits} for each in flows]
    past = {"rates_mbit": list(history.rates_mbit), "queue_bytes": history.queue_bytes}
    return {"sender": sender, "tensors": tensors, **past} | {
        name: getattr(link, name) for name in fields
    }


def _downsample(job: JobHistory) -> list[tuple[int, float]]:
    """Average the losses over consecutive groups of steps, as (last step, mean) points."""
    run = math.ceil(len(job.losses) / _MAX_POINTS) or 1
    runs = ((start, job.losses[start : start + run]) for start in range(0, len(job.losses), run))
    return [(job.steps[start + len(each) - 1], sum(each) / len(each)) for start, each in runs]
