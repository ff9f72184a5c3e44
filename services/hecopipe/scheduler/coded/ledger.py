"""From what workers say, and what each step used, to metrics.jsonl and summary.json."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hecopipe.gradcode.decoder import Mix
from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS, Order, Reply, Usage
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import Coded, Report, Round
from hecopipe.scheduler.adaptation.guard import worker_damage
from hecopipe.scheduler.coded.crew import Hand
from hecopipe.scheduler.history import check_finite
from hecopipe.scheduler.meter import Meter
from hecopipe.scheduler.rounds import Outcome
from hecopipe.scheduler.totals import Totals
from hecopipe.status import SCHEDULER, Holding, StepMetrics


class Ledger:
    def __init__(self, exchange: Exchange, values: int, totals: Totals) -> None:
        self._exchange, self._values, self._totals = exchange, values, totals
        self._meter = Meter(totals, worker_damage)
        self._usage: dict[Hand, Usage] = {}
        self._counted_s: dict[Hand, float] = {}
        self._replies: list[Reply] = []
        self._loss = 0.0
        self._metered_bytes = 0  # `_wire_bytes` at the last step, or at the start of training

    def begin(self) -> None:
        if self._totals.steps_run:  # otherwise an evaluation comes first
            self._metered_bytes = self._wire_bytes
        self._meter.begin(time.monotonic(), self._metered_bytes)

    def on_usage(self, hand: Hand, usage: Usage) -> None:
        if usage.wire_bytes >= self._usage.get(hand, usage).wire_bytes:  # they come in any order
            self._usage[hand] = usage

    def on_reply(self, reply: Reply) -> None:
        self._replies.append(reply)

    def resume(self) -> None:
        """Leaves out the time since the last step. The bytes count: an evaluation's weights are
        the next step's."""
        self._metered_bytes = self._metered_bytes or self._wire_bytes
        outcome = Outcome(Round(0, 0, 0.0, 0, ()), self._reports())
        self._meter.resume(time.monotonic(), self._metered_bytes, outcome)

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
        check_finite(order.step, loss_sum / max(1, targets), grad_norm)
        reports = self._reports()
        own = reports[SCHEDULER]
        own.grad_norm, own.coded = grad_norm, tuple(coded)
        outcome = Outcome(Round(order.round, order.step, lr, targets, ()), reports)
        self._metered_bytes = self._wire_bytes
        step = self._meter.add(outcome, time.monotonic(), self._metered_bytes, reason)
        if targets:  # the end of an epoch may leave none to the workers that answered
            self._loss = loss_sum / targets
        totals = self._totals
        for name in stragglers:
            totals.straggled_steps[name] = totals.straggled_steps.get(name, 0) + 1
        totals.staleness_sum += mix.staleness
        totals.staleness_max = max(totals.staleness_max, mix.staleness)
        return replace(
            step,
            loss=self._loss,
            activation_bits=0.0,
            weight_bits=step.activation_bits,
            staleness=mix.staleness,
            stragglers=tuple(stragglers),
        )

    def summary(self, holdings: Iterable[Holding]) -> dict[str, Any]:
        summary = self._meter.summary()
        summary["wire_bytes"] += self._wire_bytes - self._metered_bytes
        bits = summary["bits_per_value"]
        bits["weights"], bits["activations"] = bits["activations"], 0.0
        for flow in summary["flows"]:
            flow["tensors"] = flow["tensors"].replace("activations", "weights")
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

    def _reports(self) -> dict[str, Report]:
        """As a pipeline's nodes would make them. What is queued for a worker that is gone says
        nothing about the links."""
        there = {hand.name: hand for hand in self._usage if hand.is_present}
        links = tuple(link for link in self._exchange.stats() if link.peer in there)
        reports = {SCHEDULER: Report(0, links=links)}
        for name, hand in there.items():
            usage = self._usage[hand]
            before_s, self._counted_s[hand] = self._counted_s.get(hand, 0.0), usage.compute_s
            own = (usage.link,) if usage.link else ()
            reports[name] = Report(0, compute_s=usage.compute_s - before_s, links=own)
        return reports
