"""Prometheus metrics of the cluster and its jobs. docs/deployment/monitoring.md lists them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, start_http_server

from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.status import ClusterStatus, JobState, LinkStats

_NODE_STATES = "idle", "busy", "stuck", "silent", "lost", "stopped"
_COLLECT_TIMEOUT_S = 5.0

Sample = tuple[str, str, Mapping[str, str], float]  # name, help, labels, value


def serve_metrics(address: Address, measure: Callable[[], Iterable[Sample]]) -> None:
    """Serve metrics from other threads. `measure` runs on the event loop, which owns the state."""
    loop = asyncio.get_running_loop()

    async def measure_all() -> list[Sample]:
        return list(measure())

    class Collector:
        def collect(self) -> Iterable[Metric]:
            samples = asyncio.run_coroutine_threadsafe(measure_all(), loop)
            return _families(samples.result(_COLLECT_TIMEOUT_S))

    registry = CollectorRegistry()
    registry.register(Collector())
    try:
        start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise InputError(f"cannot use --metrics-listen {address}: {error.strerror}") from None


def samples(cluster: ClusterStatus, jobs: Iterable[Job]) -> Iterator[Sample]:
    for node in cluster.nodes:
        for state in _NODE_STATES:
            labels = {"node": node.info.name, "state": state}
            yield "node_state", "1 for the node's current state.", labels, node.state == state
    for sender, link in cluster.links:
        yield from _of_link(sender, link)
    for flow in cluster.pace.flows if cluster.pace else ():
        labels = {"sender": flow.sender, "peer": flow.peer, "tensors": flow.tensors}
        yield "link_value_width", "Recent bits per tensor value.", labels, flow.bits
    for job in jobs:
        yield from _of_job(job)


def _of_link(sender: str, link: LinkStats) -> Iterator[Sample]:
    for name, meaning, value in (
        ("rate_bytes_per_second", "The link's rate when it is full.", link.rate_mbit * 125_000),
        ("round_trip_seconds", "The smoothed round-trip time.", link.rtt_s),
        ("loss_ratio", "The recent share of packets lost.", link.loss),
        ("queue_bytes", "Bytes queued and not yet delivered.", link.queue_bytes),
        ("silent_seconds", "How long the link has had no answer.", link.silent_s),
        ("delivered_bytes_total", "Bytes of messages delivered.", link.delivered_bytes),
        ("repair_bytes_total", "Bytes of repair symbols sent.", link.repair_bytes),
    ):
        yield f"link_{name}", meaning, {"sender": sender, "peer": link.peer}, value


def _of_job(job: Job) -> Iterator[Sample]:
    """Yield a job's samples. They have the label `job_id`, since Prometheus reserves `job`."""
    status, totals, last = job.status, job.totals, job.last_step

    def sample(name: str, meaning: str, value: float, **labels: str) -> Sample:
        return f"job_{name}", meaning, {"job_id": status.id, **labels}, value

    for state in JobState:
        is_now = status.state is state
        yield sample("state", "1 for the job's current state.", is_now, state=state.name.lower())
    if status.state.is_final:
        yield sample("end_timestamp_seconds", "When the job ended, in Unix time.", totals.ended_at)
        return
    yield sample("step", "Steps done; it goes back after a failure.", status.step)
    yield sample("planned_steps", "Steps that the job will take.", status.steps)
    tokens = max(totals.tokens, totals.most_tokens)  # a counter may not fall
    yield sample("tokens_total", "Tokens or images trained on, each step once.", tokens)
    yield sample("wire_bytes_total", "Bytes sent over all links.", totals.wire_bytes)
    yield sample("recoveries_total", "Failures that the job recovered from.", totals.recoveries)
    yield sample("steps_run_total", "Steps run, including repeated ones.", totals.steps_run)
    for node, steps in totals.straggled_steps.items():
        yield sample("straggled_steps_total", "Steps done without the worker.", steps, node=node)
    exposure = status.exposure
    for failure, seconds in (("restart", exposure.restart_s), ("loss", exposure.loss_s)):
        yield sample("work_at_risk_seconds", "What a failure would cost.", seconds, failure=failure)
    if last:
        yield sample("loss", "The last step's training loss, in nats.", last.loss)
        yield sample("queue_depth_bytes", "Mean link queue in the last step.", last.queue_depth)
        for tensors, bits in (
            ("activations", last.activation_bits),
            ("gradients", last.gradient_bits),
            ("weights", last.weight_bits),
        ):
            yield sample("value_width", "Bits per value in the last step.", bits, tensors=tensors)


def _families(samples: Iterable[Sample]) -> Iterable[Metric]:
    families: dict[str, Metric] = {}
    for short, meaning, labels, value in samples:
        name = f"hecopipe_{short}"
        if name not in families:
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        families[name].add_sample(name, dict(labels), float(value))
    return families.values()
