"""Turning each step's result into a line of metrics.jsonl, and into the totals of summary.json."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hecopipe.core.errors import HecopipeError
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.adaptation.guard import Damage
from hecopipe.scheduler.state.totals import FlowTotal, Totals
from hecopipe.schema.status import LinkStats, StepMetrics

_LINK_FIELDS = ("peer", "carrier", "rate_mbit", "rtt_s", "loss", "delivered_bytes", "repair_bytes")
# A longer gap is no recovery: the scheduler was switched off, or its clock has leapt.
_MAX_RESTART_S = 3600.0


Links = Mapping[tuple[str, str], LinkStats]  # by sender and peer


@dataclass(frozen=True)
class StepResult:
    step: int
    loss: float
    tokens: int
    lr: float
    grad_norm: float
    compute_s: Mapping[str, float]
    links: Links
    coded: Sequence[CodecStats]
    reason: str
    wire_bytes: int = 0  # beyond those in the running count that the recorder is given
    staleness: int = 0
    stragglers: tuple[str, ...] = ()
    coding_s: Mapping[str, float] = field(default_factory=dict)
    link_wait_s: Mapping[str, float] = field(default_factory=dict)


class MetricsRecorder:
    def __init__(
        self, totals: Totals, forward: Literal["activations", "weights"], damage: Damage
    ) -> None:
        """Record into `totals`. `forward` names the tensors that travel opposite to gradients."""
        self._totals, self._forward, self._damage_of = totals, forward, damage
        self._read_at: float | None = None
        self._wire_count = 0
        self._links: Links = {}
        self._seen: Links = {}  # including links that are no longer reported

    def begin(self, wire_count: int) -> None:
        """Start on new links, which count from zero. A recovery's time goes to the next step."""
        self._links, self._seen = {}, {}
        if self._read_at is None:
            down_s = time.time() - self._totals.last_step_at
            self._read_at = time.monotonic() - (down_s if 0 < down_s < _MAX_RESTART_S else 0)
            self._wire_count = wire_count

    def resume(self, wire_count: int, links: Links) -> None:
        """Leave the time and the traffic since the last step out of the next step's metrics."""
        self._read_at, self._wire_count = time.monotonic(), wire_count
        self._links, self._seen = links, {**self._seen, **links}

    def add(self, result: StepResult, wire_count: int) -> StepMetrics:
        """Add a step to the totals and return its metrics. Raise if training has diverged."""
        assert self._read_at is not None
        if not math.isfinite(result.loss + result.grad_norm):
            raise HecopipeError(
                f"training diverged at step {result.step} (loss {result.loss:.3g}, gradient norm "
                f"{result.grad_norm:.3g}): try a lower --lr"
            )
        totals, coded, now = self._totals, result.coded, time.monotonic()
        took_s, self._read_at = max(now - self._read_at, 1e-9), now
        wire_bytes, self._wire_count = wire_count - self._wire_count + result.wire_bytes, wire_count
        byte_s, message_s = self._queued_since(result.links)
        totals.seconds += took_s
        totals.wire_bytes += wire_bytes
        totals.queue_byte_s += byte_s
        totals.queue_message_s += message_s
        for total, by_node in (
            (totals.compute_s, result.compute_s),
            (totals.coding_s, result.coding_s),
            (totals.link_wait_s, result.link_wait_s),
        ):
            for node, seconds in by_node.items():
                total[node] = total.get(node, 0.0) + seconds
        for node in result.stragglers:
            totals.straggled_steps[node] = totals.straggled_steps.get(node, 0) + 1
        totals.staleness_sum += result.staleness
        totals.staleness_max = max(totals.staleness_max, result.staleness)
        for each in coded:
            key = f"{each.cut} {'backward' if each.backward else 'forward'}"
            flow = totals.flows.setdefault(key, FlowTotal(CodecStats(*each.flow)))
            flow.coded, flow.damage = flow.coded + each, flow.damage + self._damage_of(each)
        bits = self._bits_per_value(coded)
        return StepMetrics(
            step=result.step,
            loss=result.loss,
            tokens=result.tokens,
            seconds=totals.earlier_s + totals.seconds,
            lr=result.lr,
            grad_norm=result.grad_norm,
            activation_bits=bits["activations"],
            gradient_bits=bits["gradients"],
            weight_bits=bits.get("weights", 0.0),
            wire_bytes=wire_bytes,
            queue_depth=byte_s / took_s,
            queue_messages=message_s / took_s,
            damage=sum(map(self._damage_of, coded)),
            reason=result.reason,
            staleness=result.staleness,
            stragglers=result.stragglers,
        )

    def busy_share(self, node: str) -> float:
        return self._totals.compute_s.get(node, 0.0) / (self._totals.seconds or 1)

    def time_shares(self, node: str) -> dict[str, float]:
        """Return how a stage spent the run. It codes while it does the three other things."""
        totals, busy = self._totals, self.busy_share(node)
        coding, link = (
            each.get(node, 0.0) / (totals.seconds or 1)
            for each in (totals.coding_s, totals.link_wait_s)
        )
        return {
            "busy_share": busy,
            "coding_share": coding,
            "link_wait_share": link,
            "bubble_share": max(0.0, 1 - busy - link),
        }

    def summary(self) -> dict[str, Any]:
        totals = self._totals
        flows = sorted(totals.flows.values(), key=lambda each: each.coded.flow)
        coded = [each.coded for each in flows]
        return {
            "steps": totals.steps,
            "tokens": totals.tokens,
            "seconds": totals.earlier_s + totals.seconds,
            "tokens_per_s": totals.tokens_per_s,
            "bits_per_value": self._bits_per_value(coded),
            "damage": sum(each.damage for each in flows) / totals.steps_run,
            "wire_bytes": totals.wire_bytes,
            "queue_depth_mean": totals.queue_byte_s / (totals.seconds or 1),
            "queue_messages_mean": totals.queue_message_s / (totals.seconds or 1),
            "flows": [
                {
                    "cut": each.coded.cut,
                    "tensors": self._tensors_of(each.coded),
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

    def _bits_per_value(self, coded: Sequence[CodecStats]) -> dict[str, float]:
        kinds = "activations", "gradients", self._forward
        return {kind: _bits([c for c in coded if self._tensors_of(c) == kind]) for kind in kinds}

    def _tensors_of(self, coded: CodecStats) -> str:
        """With workers, cut 0 is between them and the scheduler, and their own cuts follow."""
        if coded.backward:
            return "gradients"
        return "activations" if coded.cut else self._forward

    def _queued_since(self, links: Links) -> tuple[float, float]:
        """Return the byte-seconds and message-seconds queued since the last call, per link."""
        zero = LinkStats()
        pairs = [(link, self._seen.get(key, zero)) for key, link in links.items()]
        # The link of a worker that has come back counts from zero.
        pairs = [(a, b if a.queue_message_s >= b.queue_message_s else zero) for a, b in pairs]
        self._links, self._seen, count = links, {**self._seen, **links}, max(1, len(links))
        return (
            sum(new.queue_byte_s - old.queue_byte_s for new, old in pairs) / count,
            sum(new.queue_message_s - old.queue_message_s for new, old in pairs) / count,
        )


def _bits(flows: Sequence[CodecStats]) -> float:
    return 8 * sum(each.size for each in flows) / max(1, sum(each.values for each in flows))
