"""Describing a run's bottleneck in words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hecopipe.schema.spec import TrainSpec

_BUSY_SHARE = 0.8
# The mean number of tensors on all links together at which the links are never idle.
_LOADED_MESSAGES = 1.0


@dataclass(frozen=True)
class Load:
    """The utilization of nodes and links, averaged over some time."""

    busy_shares: Mapping[str, float]  # by node
    links: int
    queue_messages: float  # on the mean link
    queue_bytes: float

    @property
    def fills_links(self) -> bool:
        return self.queue_messages * self.links >= _LOADED_MESSAGES

    @property
    def busiest(self) -> tuple[str, float]:
        return max(self.busy_shares.items(), key=lambda each: each[1])


def describe_bottleneck(spec: TrainSpec, load: Load) -> str:
    if spec.workers:
        return _of_workers(spec, load)
    node, share = load.busiest
    busy = f"{node}, computed {share:.0%} of the time"
    if len(load.busy_shares) == 1:
        return f"Compute. The only stage, {busy}."
    if share >= _BUSY_SHARE:
        return f"Compute. The busiest stage, {busy}: a faster link would gain little."
    if not load.fills_links:
        return (
            f"Compute, and the stages' waiting for each other. The busiest, {busy}, and the links "
            "were mostly idle. A larger --batch-size keeps the pipeline fuller."
        )
    if spec.codec != "adaptive":
        advice = "--codec adaptive would send far less."
    elif spec.activation_bits or spec.gradient_bits:
        advice = "Without the --*-bits flags the codec would adapt to them."
    else:
        advice = "Fewer --stages send less; a larger --tolerance trades quality for speed."
    queued_kb = load.queue_bytes / 1e3
    return f"The links. A mean queue of {queued_kb:,.0f} kB; the busiest stage, {busy}. {advice}"


def _of_workers(spec: TrainSpec, load: Load) -> str:
    shares = sorted(load.busy_shares.values())
    median = shares[len(shares) // 2]
    busy = f"The median worker computed {median:.0%} of the time"
    if median >= _BUSY_SHARE:
        return f"Compute. {busy}: a faster link would gain little."
    if load.fills_links:
        advice = "LoRA, or a larger --batch-size," if spec.full else "A larger --batch-size"
        return f"The links. {busy}. {advice} sends less for each row."
    if shares[-1] >= _BUSY_SHARE:
        slowest = load.busiest[0]
        return f"Waiting for {slowest}. {busy}. A pgc scheme with more --stragglers waits less."
    return f"Round trips, and the scheduler's part of each step. {busy}. Raise --batch-size."
