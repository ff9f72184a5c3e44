"""Simulate a long pipeline in virtual time, with the real planner, policy and links."""

from __future__ import annotations

import random
import time
from functools import partial
from itertools import combinations, count

import typer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.bench.world import World
from hecopipe.emulator.scenario import SCENARIOS, Scenario
from hecopipe.harq.outgoing import Priority
from hecopipe.pipeline.flows import OutgoingFlows
from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowRate, RateAdvice
from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.scheduler.adaptation.policy import PrecisionPolicy
from hecopipe.scheduler.planner.forecast import compare
from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.search import best_plan
from hecopipe.scheduler.planner.timing import FORWARD_SHARE, step_seconds
from hecopipe.schema.plan import Capacity, Flow, PathSpeed, Plan, Weights
from hecopipe.schema.spec import DEFAULT_ACTIVATION_BITS, DEFAULT_GRADIENT_BITS, TrainSpec

_DEEP_GPT2 = Weights(128, 768, 39_400_000, 7_100_000, 38_600_000, vocabulary=50_257)
_ROWS, _SEQ_LEN = 64, 16
_BLOCK_S = 1e-4  # the seconds that one block takes for one token, on the fastest device


def pose(devices: int, scenario: Scenario) -> Problem:
    """Return a planning problem whose devices differ up to threefold in speed."""
    chance = random.Random(0)
    block_s = {f"d{index}": _BLOCK_S * chance.uniform(1, 3) for index in range(devices)}
    nodes = {name: Capacity(0.0, s, 5.4 * s, machine=name) for name, s in block_s.items()}

    path = PathSpeed(scenario.rate.mean_mbit, 2e-3 * scenario.delay_ms)
    paths = dict.fromkeys(map(frozenset, combinations(nodes, 2)), path)
    bits = DEFAULT_ACTIVATION_BITS, DEFAULT_GRADIENT_BITS
    return Problem(_DEEP_GPT2, _ROWS, _SEQ_LEN, False, False, *bits, nodes, paths)


class SimulatedPipeline:
    """A pipeline with no model, whose passes take the time that the planner expects.

    Each flow's precision floor stays at the problem's bits, and rate advice arrives instantly.
    """

    def __init__(self, problem: Problem, plan: Plan, scenario: Scenario) -> None:
        self._problem, self._plan, self.world = problem, plan, World(scenario)
        self._tokens = problem.tokens(plan.microbatches)
        self._links = {flow: self.world.link(*plan.ends_of(flow)) for flow in plan.flows}
        self._floors = {
            flow: problem.gradient_bits if flow.backward else problem.activation_bits
            for flow in plan.flows
        }
        self._values = self._tokens * problem.weights.width
        self._policy, self._flows, self._pulses = (
            PrecisionPolicy(self._values),
            OutgoingFlows(),
            count(1),
        )
        self._compute_s = max(problem.compute_s(each, self._tokens) for each in plan.segments)
        self._orders: dict[str, PipelineSchedule] = {}
        self._arrived: set[Pass] = set()
        self._busy: set[str] = set()
        self.values = self.sent_bytes = 0
        self.deciding_s: list[float] = []
        self.world.after(QUEUE_REPORT_S, self._pulse)

    def step(self) -> None:
        plan, self._arrived = self._plan, set()
        self._orders = {node: PipelineSchedule(plan, node) for node in plan.nodes}
        for order in self._orders.values():
            order.add(0, plan.microbatches, trains=True)
        first = plan.nodes[0]
        self._work(first)
        self.world.run(
            until=lambda: self._orders[first].is_finished(0) and not self._busy, each=self._collect
        )

    def _work(self, node: str) -> None:
        if node not in self._busy and (which := self._orders[node].take(self._arrived)):
            self._busy.add(node)
            both_s = self._problem.compute_s(self._plan.segments[which.segment], self._tokens)
            share = 1 - FORWARD_SHARE if which.backward else FORWARD_SHARE
            self.world.after(share * both_s, partial(self._finish, node, which))

    def _finish(self, node: str, which: Pass) -> None:
        self._busy.remove(node)
        flow = Flow(which.segment - which.backward, which.backward)
        if link := self._links.get(flow):
            size = round(self._values * self._flows.settings.bits.get(flow, self._floors[flow]) / 8)
            priority = Priority.GRADIENT if flow.backward else Priority.ACTIVATION
            number = link.send(which.microbatch.to_bytes(size, "little"), priority)
            self._flows.on_sent(self.world.now, flow, number, size)
            self.values, self.sent_bytes = self.values + self._values, self.sent_bytes + size
        self._work(node)

    def _collect(self) -> None:
        for flow, link in self._links.items():
            while link.confirmed:
                self._flows.on_delivered(self.world.now, flow, link.confirmed.popitem()[0])
            while link.received:
                microbatch = int.from_bytes(link.received.pop()[:4], "little")
                self._arrived.add(Pass(flow.cut + (not flow.backward), microbatch, flow.backward))
                self._work(link.target)

    def _pulse(self) -> None:
        now, floors = self.world.now, self._floors
        rtts = {flow: self._problem.path(*self._plan.ends_of(flow)).rtt_s for flow in floors}
        queues, started = self._flows.queue_report(now, rtts), time.perf_counter()
        decision = self._policy.decide(now, queues, floors, self._compute_s)
        self.deciding_s.append(time.perf_counter() - started)
        rates = tuple(FlowRate(*flow, decision.bits[flow], floors[flow]) for flow in floors)
        self._flows.on_advice(
            RateAdvice(next(self._pulses), max(self._compute_s, QUEUE_REPORT_S), rates)
        )
        for link in self._links.values():
            link.sender.channel_is_full = decision.channel_is_full
        self.world.after(QUEUE_REPORT_S, self._pulse)


def main(devices: list[int], scenario: str = "loss") -> None:
    """Simulate one step of a 128-block GPT-2 on 64 rows of 16 tokens, for each count of DEVICES."""
    network = SCENARIOS[scenario]
    print_header(
        "Devices, all used",
        "Planning, s",
        "A decision, ms",
        "Tokens/s",
        "Predicted tokens/s",
        "Bits",
        "Mbit/s carried",
        "Stages by default",
    )
    for each in devices:
        problem, started = pose(each, network), time.perf_counter()
        plan = best_plan(problem)
        planning_s = time.perf_counter() - started
        pipeline = SimulatedPipeline(problem, plan, network)
        pipeline.step()
        step_s = pipeline.world.now
        chosen = compare(problem, TrainSpec(), list(problem.nodes), {}, 0).way("pipeline")
        print_row(
            each,
            f"{planning_s:.2f}",
            f"{1e3 * sum(pipeline.deciding_s) / len(pipeline.deciding_s):.2f}",
            f"{problem.step_tokens / step_s:.0f}",
            f"{problem.step_tokens / step_seconds(problem, plan):.0f}",
            f"{8 * pipeline.sent_bytes / pipeline.values:.1f}",
            f"{8e-6 * pipeline.sent_bytes / step_s:.1f}",
            len(chosen.places) if chosen else 1,
        )


if __name__ == "__main__":
    typer.run(main)
