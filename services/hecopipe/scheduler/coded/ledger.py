"""From what workers say, and what each step used, to metrics.jsonl and summary.json."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hecopipe.gradcode.decoder import Mix
from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS, Order, Reply, Usage
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import Coded
from hecopipe.scheduler.adaptation.guard import Damage
from hecopipe.scheduler.coded.crew import Hand
from hecopipe.scheduler.meter import Links, Meter, StepTaken
from hecopipe.scheduler.totals import Totals
from hecopipe.status import SCHEDULER, Holding, StepMetrics


class Ledger:
    def __init__(self, exchange: Exchange, values: int, totals: Totals, damage: Damage) -> None:
        self._exchange, self._values, self._totals = exchange, values, totals
        self._meter = Meter(totals, "weights", damage)
        self._usage: dict[Hand, Usage] = {}
        self._counted_s: dict[Hand, float] = {}
        self._replies: list[Reply] = []
        self._loss = 0.0
        self._metered_bytes = 0  # `_wire_bytes` at the last step, or at the start of training

    def begin(self) -> None:
        self._metered_bytes = self._wire_bytes
        self._meter.begin(self._metered_bytes)

    def on_usage(self, hand: Hand, usage: Usage) -> None:
        if usage.wire_bytes >= self._usage.get(hand, usage).wire_bytes:  # they come in any order
            self._usage[hand] = usage

    def on_reply(self, reply: Reply) -> None:
        self._replies.append(reply)

    def resume(self) -> None:
        """Leaves out the time since the last step. The bytes count: an evaluation's weights are
        the next step's."""
        if not self._totals.steps_run:
            self._metered_bytes = self._wire_bytes
        self._take_compute_s()
        self._meter.resume(self._metered_bytes, self._links())

    def take_coded(self, update_sizes: Sequence[int], bits: float, noise: float) -> list[Coded]:
        """What was encoded in this step. The rest describes the weights that were sent."""
        replies, self._replies = self._replies, []
        up = [(sum(map(len, each.pieces)), each.bits, each.noise) for each in replies]
        down = [(size, bits, noise) for size in update_sizes]
        return [
            Coded(
                *flow,
                values=self._values * len(sent),
                size=sum(size for size, _, _ in sent),
                noise=sum(noise for _, _, noise in sent) / len(sent),
                coarseness=self._values * sum(4.0**-bits for _, bits, _ in sent),
            )
            for flow, sent in ((WEIGHTS, down), (GRADIENTS, up))
            if sent
        ]

    def add_step(
        self,
        order: Order,
        mix: Mix,
        lr: float,
        grad_norm: float,
        coded: Sequence[Coded],
        reason: str,
        stragglers: Sequence[str],
    ) -> StepMetrics:
        targets, loss_sum = (sum(getattr(p, k) for p in mix.news) for k in ("targets", "loss_sum"))
        if targets:  # the end of an epoch may leave none to the workers that answered
            self._loss = loss_sum / targets
        effort = self._take_compute_s(), self._links(), coded
        taken = StepTaken(order.step, self._loss, targets, lr, grad_norm, *effort)
        self._metered_bytes = self._wire_bytes
        step = self._meter.add(taken, self._metered_bytes, reason)
        totals = self._totals
        for name in stragglers:
            totals.straggled_steps[name] = totals.straggled_steps.get(name, 0) + 1
        totals.staleness_sum += mix.staleness
        totals.staleness_max = max(totals.staleness_max, mix.staleness)
        return replace(step, staleness=mix.staleness, stragglers=tuple(stragglers))

    def summary(self, holdings: Iterable[Holding]) -> dict[str, Any]:
        summary = self._meter.summary()
        summary["wire_bytes"] += self._wire_bytes - self._metered_bytes
        held = {holding.node: holding.partitions for holding in holdings}
        names = dict.fromkeys((*held, *(hand.name for hand in self._usage)))
        return summary | {
            "staleness_max": self._totals.staleness_max,
            "staleness_mean": self._totals.staleness_sum / self._totals.steps_run,
            "workers": [
                {
                    "node": name,
                    "partitions": held.get(name, ()),
                    "gradients": sum(u.gradients for h, u in self._usage.items() if h.name == name),
                    "straggled_steps": self._totals.straggled_steps.get(name, 0),
                    "busy_share": self._meter.busy_share(name),
                }
                for name in names
            ],
        }

    @property
    def _wire_bytes(self) -> int:
        return self._exchange.wire_bytes + sum(each.wire_bytes for each in self._usage.values())

    def _links(self) -> Links:
        """What is queued for a worker that is gone says nothing about the links."""
        there = {hand.name: usage.link for hand, usage in self._usage.items() if hand.is_present}
        down = {(SCHEDULER, k.peer): k for k in self._exchange.stats() if k.peer in there}
        return down | {(name, link.peer): link for name, link in there.items() if link}

    def _take_compute_s(self) -> dict[str, float]:
        """Since the last call."""
        now = {hand: usage.compute_s for hand, usage in self._usage.items() if hand.is_present}
        before, self._counted_s = self._counted_s, self._counted_s | now
        return {hand.name: seconds - before.get(hand, 0.0) for hand, seconds in now.items()}
