"""From the nodes' reports to the lines of metrics.jsonl and the totals of summary.json."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hecopipe.pipeline.messages import Coded
from hecopipe.scheduler.adaptation.guard import damage
from hecopipe.scheduler.rounds import Outcome
from hecopipe.status import LinkStats, StepMetrics

_LINK_FIELDS = ("peer", "carrier", "rate_mbit", "rtt_s", "loss", "delivered_bytes", "repair_bytes")


class Meter:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._read_at, self._own_wire_bytes = 0.0, 0
        self._links: dict[tuple[str, str], LinkStats] = {}
        self._first: StepMetrics | None = None
        self._steps = 0
        self._totals: dict[str, float] = {}
        self._flows: dict[tuple[int, bool], Coded] = {}  # with damage in the place of noise

    def resume(self, now: float, own_wire_bytes: int, before: Outcome) -> None:
        """Leave out all since the last step, up to the end of that round of evaluation."""
        self._read_at, self._own_wire_bytes = now, own_wire_bytes
        self._links = _links_of(before)

    def forget_links(self) -> None:
        """A new plan's links count from zero."""
        self._links = {}

    def add(self, outcome: Outcome, now: float, own_wire_bytes: int, reason: str) -> StepMetrics:
        reports, work = outcome.reports.values(), outcome.round
        took_s, self._read_at = max(now - self._read_at, 1e-9), now
        self.seconds += took_s
        wire_bytes = own_wire_bytes - self._own_wire_bytes + sum(r.wire_bytes for r in reports)
        self._own_wire_bytes = own_wire_bytes
        byte_s, message_s = self._queued_since(_links_of(outcome))
        coded = [each for report in reports for each in report.coded]
        step = StepMetrics(
            step=work.step,
            loss=outcome.loss_sum / max(1, work.target_tokens),
            tokens=work.target_tokens,
            seconds=self.seconds,
            lr=work.lr,
            grad_norm=next(iter(reports)).grad_norm,
            activation_bits=_bits(coded, backward=False),
            gradient_bits=_bits(coded, backward=True),
            wire_bytes=wire_bytes,
            queue_depth=byte_s / took_s,
            queue_messages=message_s / took_s,
            damage=sum(map(damage, coded)),
            reason=reason,
        )
        self._first, self._steps = self._first or step, self._steps + 1
        self._count(tokens=step.tokens, wire_bytes=wire_bytes, byte_s=byte_s, message_s=message_s)
        self._count(**{f"compute_s {node}": r.compute_s for node, r in outcome.reports.items()})
        for each in coded:
            old = self._flows.get(each.flow) or Coded(*each.flow)
            self._flows[each.flow] = old.plus(each.values, each.size, damage(each))
        return step

    def busy_share(self, node: str) -> float:
        return self._totals[f"compute_s {node}"] / self.seconds

    def summary(self) -> dict[str, Any]:
        first, totals, flows = self._first, self._totals, self._flows.values()
        assert first is not None
        # The first step pays for warming up, and is left out unless it is the only one.
        if self._steps > 1:
            tokens_per_s = (totals["tokens"] - first.tokens) / (self.seconds - first.seconds)
        else:
            tokens_per_s = totals["tokens"] / self.seconds
        return {
            "steps": self._steps,
            "tokens": totals["tokens"],
            "seconds": self.seconds,
            "tokens_per_s": tokens_per_s,
            "bits_per_value": {
                "activations": _bits(flows, backward=False),
                "gradients": _bits(flows, backward=True),
            },
            "damage": sum(each.noise for each in flows) / self._steps,
            "wire_bytes": totals["wire_bytes"],
            "queue_depth_mean": totals["byte_s"] / self.seconds,
            "queue_messages_mean": totals["message_s"] / self.seconds,
            "flows": [
                {
                    "cut": each.cut,
                    "tensors": "gradients" if each.backward else "activations",
                    "bits": each.bits,
                    "damage": each.noise / self._steps,
                }
                for _, each in sorted(self._flows.items())
            ],
            "links": [
                {"sender": sender} | {name: getattr(link, name) for name in _LINK_FIELDS}
                for (sender, _), link in sorted(self._links.items())
            ],
        }

    def _count(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._totals[name] = self._totals.get(name, 0) + amount

    def _queued_since(self, links: dict[tuple[str, str], LinkStats]) -> tuple[float, float]:
        """Byte-seconds and message-seconds, on the mean link."""
        pairs = [(link, self._links.get(key, LinkStats())) for key, link in links.items()]
        self._links, count = links, max(1, len(links))
        return (
            sum(new.queue_byte_s - old.queue_byte_s for new, old in pairs) / count,
            sum(new.queue_message_s - old.queue_message_s for new, old in pairs) / count,
        )


def _links_of(outcome: Outcome) -> dict[tuple[str, str], LinkStats]:
    return {(node, k.peer): k for node, report in outcome.reports.items() for k in report.links}


def _bits(flows: Iterable[Coded], *, backward: bool) -> float:
    chosen = [each for each in flows if each.backward == backward]
    return 8 * sum(each.size for each in chosen) / max(1, sum(each.values for each in chosen))
