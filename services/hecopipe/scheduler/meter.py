"""From the nodes' reports to the lines of metrics.jsonl and the totals of summary.json."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from hecopipe.pipeline.messages import Coded
from hecopipe.plan import Flow
from hecopipe.scheduler.adaptation.guard import Damage, damage
from hecopipe.scheduler.rounds import Outcome
from hecopipe.scheduler.totals import FlowTotal, Totals
from hecopipe.status import LinkStats, StepMetrics

_LINK_FIELDS = ("peer", "carrier", "rate_mbit", "rtt_s", "loss", "delivered_bytes", "repair_bytes")
# A longer gap is no recovery: the scheduler was switched off, or its clock has leapt.
_LONGEST_RESTART_S = 3600.0


class Meter:
    def __init__(self, totals: Totals, damage: Damage = damage) -> None:
        self._totals, self._damage_of = totals, damage
        self._read_at: float | None = None
        self._own_wire_bytes = 0
        self._links: dict[tuple[str, str], LinkStats] = {}
        self._seen: dict[tuple[str, str], LinkStats] = {}  # those that have gone quiet too

    def begin(self, now: float, own_wire_bytes: int) -> None:
        """On new links, which count from zero. A recovery's time goes to the next step."""
        self._links, self._seen = {}, {}
        if self._read_at is None:
            down_s = time.time() - self._totals.last_step_at
            self._read_at = now - (down_s if 0 < down_s < _LONGEST_RESTART_S else 0)
            self._own_wire_bytes = own_wire_bytes

    def resume(self, now: float, own_wire_bytes: int, before: Outcome) -> None:
        """Leave out all since the last step, up to the end of that round of evaluation."""
        self._read_at, self._own_wire_bytes = now, own_wire_bytes
        self._links = _links_of(before)
        self._seen |= self._links

    def add(self, outcome: Outcome, now: float, own_wire_bytes: int, reason: str) -> StepMetrics:
        assert self._read_at is not None
        totals, reports, work = self._totals, outcome.reports.values(), outcome.round
        took_s, self._read_at = max(now - self._read_at, 1e-9), now
        wire_bytes = own_wire_bytes - self._own_wire_bytes + sum(r.wire_bytes for r in reports)
        self._own_wire_bytes = own_wire_bytes
        byte_s, message_s = self._queued_since(_links_of(outcome))
        coded = [each for report in reports for each in report.coded]
        totals.seconds += took_s
        totals.wire_bytes += wire_bytes
        totals.queue_byte_s += byte_s
        totals.queue_message_s += message_s
        for node, report in outcome.reports.items():
            totals.compute_s[node] = totals.compute_s.get(node, 0.0) + report.compute_s
        for each in coded:
            flow = totals.flows.setdefault(_key(each.flow), FlowTotal(Coded(*each.flow)))
            flow.coded, flow.damage = flow.coded + each, flow.damage + self._damage_of(each)
        return StepMetrics(
            step=work.step,
            loss=outcome.loss,
            tokens=work.target_tokens,
            seconds=totals.seconds,
            lr=work.lr,
            grad_norm=outcome.grad_norm,
            activation_bits=_bits(coded, backward=False),
            gradient_bits=_bits(coded, backward=True),
            wire_bytes=wire_bytes,
            queue_depth=byte_s / took_s,
            queue_messages=message_s / took_s,
            damage=sum(map(self._damage_of, coded)),
            reason=reason,
        )

    def busy_share(self, node: str) -> float:
        return self._totals.compute_s.get(node, 0.0) / self._totals.seconds

    def summary(self) -> dict[str, Any]:
        totals = self._totals
        flows = sorted(totals.flows.values(), key=lambda each: each.coded.flow)
        coded = [each.coded for each in flows]
        # The first step pays for warming up, and is left out unless it is the only one.
        tokens, seconds = totals.tokens, totals.seconds
        if totals.steps > 1:
            tokens, seconds = tokens - totals.first_tokens, seconds - totals.first_seconds
        return {
            "steps": totals.steps,
            "tokens": totals.tokens,
            "seconds": totals.seconds,
            "tokens_per_s": tokens / seconds,
            "bits_per_value": {
                "activations": _bits(coded, backward=False),
                "gradients": _bits(coded, backward=True),
            },
            "damage": sum(each.damage for each in flows) / totals.steps_run,
            "wire_bytes": totals.wire_bytes,
            "queue_depth_mean": totals.queue_byte_s / totals.seconds,
            "queue_messages_mean": totals.queue_message_s / totals.seconds,
            "flows": [
                {
                    "cut": each.coded.cut,
                    "tensors": "gradients" if each.coded.backward else "activations",
                    "bits": each.coded.bits,
                    "precision_bits": each.coded.precision_bits,
                    "damage": each.damage / totals.steps_run,
                }
                for each in flows
            ],
            "links": [
                {"sender": sender} | {name: getattr(link, name) for name in _LINK_FIELDS}
                for (sender, _), link in sorted(self._links.items())
            ],
        }

    def _queued_since(self, links: dict[tuple[str, str], LinkStats]) -> tuple[float, float]:
        """Byte-seconds and message-seconds, on the mean link."""
        pairs = [(link, self._seen.get(key, LinkStats())) for key, link in links.items()]
        # The link of a worker that has come back counts from zero.
        pairs = [
            (a, b if a.queue_message_s >= b.queue_message_s else LinkStats()) for a, b in pairs
        ]
        self._links, self._seen, count = links, self._seen | links, max(1, len(links))
        return (
            sum(new.queue_byte_s - old.queue_byte_s for new, old in pairs) / count,
            sum(new.queue_message_s - old.queue_message_s for new, old in pairs) / count,
        )


def _key(flow: Flow) -> str:
    return f"{flow.cut} {'backward' if flow.backward else 'forward'}"


def _links_of(outcome: Outcome) -> dict[tuple[str, str], LinkStats]:
    return {(node, k.peer): k for node, report in outcome.reports.items() for k in report.links}


def _bits(flows: Iterable[Coded], *, backward: bool) -> float:
    chosen = [each for each in flows if each.backward == backward]
    return 8 * sum(each.size for each in chosen) / max(1, sum(each.values for each in chosen))
