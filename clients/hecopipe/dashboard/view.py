"""The dashboard's state, as the JSON that its page renders."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hecopipe.dashboard.follower import ClusterFollower, JobHistory, LinkHistory
from hecopipe.schema.status import ClusterStatus, LinkStats, NodeStatus, Pace

_MAX_POINTS = 300


def view(follower: ClusterFollower) -> dict[str, Any]:
    cluster, job = follower.cluster, follower.job
    pace = cluster.pace or Pace("")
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
        "job": _job(job, cluster, pace) if job else None,
        "queued": sum(not each.state.is_final and each.id != pace.job_id for each in cluster.jobs),
        "nodes": [_node(node, cluster, pace) for node in nodes],
        # A pipeline's links to the scheduler carry little, and matter only when they fail.
        "links": [link for link in links if link["tensors"] or link["trouble"]],
    }


def _job(job: JobHistory, cluster: ClusterStatus, pace: Pace) -> dict[str, Any]:
    status, last = job.status, job.last_step
    state, cause = status.state.name.lower(), status.detail
    if pace.job_id == status.id:
        cause = pace.cause
    elif not status.state.is_final and all(each.id != status.id for each in cluster.jobs):
        state, cause = "ended", ""
    return {
        "id": status.id,
        "model": status.model,
        "state": state,
        "is_running": pace.job_id == status.id,
        "cause": cause,
        "step": status.step,
        "steps": status.steps,
        "tokens_per_s": pace.tokens_per_s,
        "counts_images": pace.counts_images,
        "loss": last.loss if last else None,
        "losses": _downsample(job.losses),
        "precision": last.reason if last else "",
        "stragglers": last.stragglers if last else (),
        "at_risk_s": status.exposure.loss_s,
        "events": [{"time": time, "text": text} for time, text in reversed(job.events)],
    }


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


def _downsample(losses: Sequence[float]) -> list[tuple[int, float]]:
    """Average the losses over consecutive groups of steps, as (last step, mean) points."""
    run = math.ceil(len(losses) / _MAX_POINTS) or 1
    runs = ((start, losses[start : start + run]) for start in range(0, len(losses), run))
    return [(start + len(each), sum(each) / len(each)) for start, each in runs]
