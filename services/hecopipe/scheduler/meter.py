"""From the nodes' reports to the lines of metrics.jsonl and the totals of summary.json."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any

from hecopipe.pipeline.messages import SCHEDULER
from hecopipe.scheduler.rounds import Outcome
from hecopipe.status import StepMetrics

_LINK_FIELDS = ("peer", "carrier", "rate_mbit", "rtt_s", "loss", "delivered_bytes", "repair_bytes")


@dataclass(frozen=True)
class _Reading:
    """Counters that only grow, at one moment."""

    seconds: float
    wire_bytes: int
    queue_message_s: float

    @classmethod
    def after(cls, outcome: Outcome, now: float, own_wire_bytes: int) -> _Reading:
        reports = outcome.reports.values()
        queues = [k.queue_message_s for r in reports for k in r.links if k.peer != SCHEDULER]
        wire_bytes = own_wire_bytes + sum(report.wire_bytes for report in reports)
        return cls(now, wire_bytes, sum(queues) / max(1, len(queues)))

    def since(self, earlier: _Reading) -> _Reading:
        return _Reading(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))

    @property
    def queue_depth(self) -> float:
        return self.queue_message_s / self.seconds if self.seconds > 0 else 0.0


class Meter:
    def __init__(self, before: Outcome, now: float, own_wire_bytes: int) -> None:
        """`before` is the last round ahead of training."""
        self._start = self._latest = _Reading.after(before, now, own_wire_bytes)
        self._first: StepMetrics | None = None
        self._last: StepMetrics | None = None
        self._tokens = 0
        self._reports = before.reports
        self._coded = [0, 0, 0, 0]
        self._compute_s = dict.fromkeys(before.reports, 0.0)

    def add(self, outcome: Outcome, now: float, own_wire_bytes: int) -> StepMetrics:
        reading = _Reading.after(outcome, now, own_wire_bytes)
        during, self._latest = reading.since(self._latest), reading
        reports, work = outcome.reports.values(), outcome.round
        coded = [
            sum(report.activation_bytes for report in reports),
            sum(report.activation_values for report in reports),
            sum(report.gradient_bytes for report in reports),
            sum(report.gradient_values for report in reports),
        ]
        self._coded = [total + each for total, each in zip(self._coded, coded, strict=True)]
        self._reports = outcome.reports
        self._tokens += work.target_tokens
        for node, report in outcome.reports.items():
            self._compute_s[node] += report.compute_s
        self._last = StepMetrics(
            step=work.step,
            loss=outcome.loss_sum / max(1, work.target_tokens),
            tokens=work.target_tokens,
            seconds=now - self._start.seconds,
            lr=work.lr,
            grad_norm=next(iter(reports)).grad_norm,
            activation_bits=_bits(*coded[:2]),
            gradient_bits=_bits(*coded[2:]),
            wire_bytes=during.wire_bytes,
            queue_depth=during.queue_depth,
        )
        self._first = self._first or self._last
        return self._last

    def busy_share(self, node: str) -> float:
        return self._compute_s[node] / self._latest.since(self._start).seconds

    def summary(self) -> dict[str, Any]:
        first, last = self._first, self._last
        assert first is not None and last is not None
        total = self._latest.since(self._start)
        # The first step pays for warming up, and is left out unless it is the only one.
        if last.seconds > first.seconds:
            tokens_per_s = (self._tokens - first.tokens) / (last.seconds - first.seconds)
        else:
            tokens_per_s = self._tokens / last.seconds
        return {
            "steps": last.step,
            "tokens": self._tokens,
            "seconds": last.seconds,
            "tokens_per_s": tokens_per_s,
            "bits_per_value": {
                "activations": _bits(*self._coded[:2]),
                "gradients": _bits(*self._coded[2:]),
            },
            "wire_bytes": total.wire_bytes,
            "queue_depth_mean": total.queue_depth,
            "links": [
                {"sender": node} | {name: getattr(link, name) for name in _LINK_FIELDS}
                for node, report in sorted(self._reports.items())
                for link in report.links
                if link.peer != SCHEDULER
            ],
        }


def _bits(size: int, values: int) -> float:
    return 8 * size / values if values else 0.0
