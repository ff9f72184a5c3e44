"""The policy and the guard in closed loops, in virtual time."""

import math
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.pipeline.flows import OutgoingFlows
from hecopipe.pipeline.messages import QUEUE_REPORT_S, CodecStats, FlowQueue, FlowRate, RateAdvice
from hecopipe.scheduler.adaptation import policy
from hecopipe.scheduler.adaptation.effort import CodingEffort
from hecopipe.scheduler.adaptation.guard import QualityGuard, WorkerDamage, pipeline_damage
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import TrainSpec

FLOWS = [Flow(cut, backward) for cut in range(3) for backward in (False, True)]
FLOORS = {flow: 1.5 if flow.backward else 2.5 for flow in FLOWS}
VALUES, COMPUTE_S = 65_536, 0.05
damage = pipeline_damage(TrainSpec(full=True))


class Loop:
    """One shared channel, where waiting grows with the load. Flows across `wired` cuts are free."""

    def __init__(self, seed=0, wired=(), fixed=(), saved_bits=0):
        self.policy, self.chance = policy.PrecisionPolicy(VALUES, fixed), random.Random(seed)
        self.now, self.bits, self.wired, self.saved_bits = 0.0, dict(FLOORS), wired, saved_bits

    def sent_bits(self, flow):
        """Rotation saves bits below the highest precision."""
        bits = self.bits[flow]
        return bits if bits >= 8 else max(bits - self.saved_bits, bits / 3)

    def run(self, seconds, mbit):
        """Mean bits at each queue report."""
        means = []
        for _ in range(round(seconds / QUEUE_REPORT_S)):
            self.now += QUEUE_REPORT_S
            sizes = {flow: VALUES * self.sent_bits(flow) / 8 for flow in FLOWS}
            air_s = {f: 8e-6 * size / mbit * (f.cut not in self.wired) for f, size in sizes.items()}
            self.load = sum(air_s.values()) / COMPUTE_S
            stretch = 1 / max(1 - self.load / 2, 0.25)
            waits = {
                f: s and s * stretch * self.chance.uniform(0.7, 1.3) + policy.UNAVOIDABLE_S
                for f, s in air_s.items()
            }
            queues = [FlowQueue(*f, waits[f], sizes[f], self.bits[f]) for f in FLOWS]
            decision = self.policy.decide(self.now, queues, FLOORS, COMPUTE_S)
            self.bits, self.reason = decision.bits, decision.reason
            assert all(FLOORS[f] <= bits <= 8 or bits == 16 for f, bits in self.bits.items())
            means.append(sum(self.bits.values()) / len(FLOWS))
        return means


def test_a_fade_is_met_within_two_seconds_and_spare_capacity_is_used_again():
    loop = Loop()
    assert loop.run(5, 300)[-1] == 8
    assert loop.reason == policy.SPARE
    loop.run(2, 10)
    assert (loop.bits, loop.reason) == (FLOORS, policy.AT_FLOOR)
    assert loop.run(2, 0.001) == [2.0] * 4
    assert loop.run(6, 300)[-1] == 8


def test_a_link_faster_than_the_codec_gets_bf16_until_it_fades():
    loop = Loop()
    assert loop.run(5, 2000)[-1] == 16
    assert loop.run(2, 10)[-1] == 2
    assert loop.run(6, 2000)[-1] == 8
    assert loop.run(6, 2000)[-1] == 16


@given(st.floats(10, 1000), st.floats(10, 1000), st.integers(0, 100), st.sampled_from([0, 0.5, 2]))
def test_on_a_steady_channel_it_settles_and_does_not_oscillate(before, mbit, seed, saved_bits):
    loop = Loop(seed, saved_bits=saved_bits)
    loop.run(10, before)
    loop.run(10, mbit)
    means = loop.run(60, mbit)
    moves = [b - a for a, b in pairwise(means) if a != b]
    assert not any(a * b < 0 for a, b in pairwise(moves))
    assert means[-1] == 2.0 or loop.load < 0.75
    assert means[-1] >= 8.0 or loop.load > 0.2


def test_links_that_share_a_channel_share_its_budget():
    shared, alone = Loop(), Loop(wired=(1, 2))
    shared.run(20, 60)
    alone.run(20, 60)
    assert shared.reason == policy.MATCHING
    assert shared.bits[FLOWS[0]] + 2 < alone.bits[FLOWS[0]]


def test_a_full_channel_stays_full_while_the_late_nodes_are_silent():
    chooser, late = (
        policy.PrecisionPolicy(100_000),
        [FlowQueue(*flow, 2.0, 1000, 2.0) for flow in FLOWS],
    )
    assert chooser.decide(0.0, late, FLOORS, 0.1).channel_is_full
    assert all(chooser.decide(now, [], FLOORS, 0.1).channel_is_full for now in range(1, 9))


def test_a_wired_link_keeps_its_bits_beside_a_bad_one():
    loop = Loop(wired=(1,))
    loop.run(10, 2)
    assert loop.bits == FLOORS | {Flow(1, False): 8, Flow(1, True): 8}


def test_a_rate_that_the_user_fixed_is_left_alone():
    loop = Loop(fixed={flow for flow in FLOWS if flow.backward})
    loop.run(10, 1000)
    assert [loop.bits[flow] for flow in FLOWS] == [16, 1.5] * 3


def settled(spec, sensitivity, steps=80):
    """The guard's floors and their damage, on a model whose noise falls faster than it assumes."""
    guard = QualityGuard(spec, FLOWS, damage)
    for _ in range(steps):
        coded = [
            CodecStats(*flow, 8000, 1000, sensitivity[flow] * 5.0**-bits, 8000 * 4.0**-bits)
            for flow, bits in guard.floors.items()
        ]
        for each in coded:
            guard.observe(each)
    return guard.floors, sum(map(damage, coded))


@pytest.mark.parametrize("tolerance", [0.005, 0.02, 0.05])
def test_the_guard_holds_the_damage_at_the_tolerance(tolerance):
    sensitivity = dict(zip(FLOWS, (2, 20, 40, 20, 2, 60), strict=True))
    floors, nats = settled(TrainSpec(tolerance=tolerance), sensitivity)
    assert nats == pytest.approx(tolerance, rel=0.02)
    assert floors[Flow(1, False)] > floors[Flow(0, False)] + 1


@pytest.mark.parametrize("staleness", [0, 1])
def test_tolerance_left_unused_is_spent_in_a_fade_and_no_more_than_that(staleness):
    guard, costs, fade_bits = QualityGuard(TrainSpec(), FLOWS, damage, staleness), [], []
    for step in range(400):
        is_fade = step % 20 >= 14 or step >= 340
        floors = guard.floors_now(3, steps_left=1000)
        bits = {flow: floor if is_fade else 6 for flow, floor in floors.items()}
        coded = [CodecStats(*f, 8000, 1000, 20 * 4.0**-b, 8000 * 4.0**-b) for f, b in bits.items()]
        guard.observe_step(coded)
        costs.append(sum(map(damage, coded)))
        fade_bits.append(bits[FLOWS[0]] - guard.floors[FLOWS[0]])
    allowed = 0.015 if staleness else 0.02
    assert fade_bits[334] == pytest.approx(-1, abs=0.05)
    assert max(sum(costs[:end]) / end for end in range(20, 400)) < allowed
    assert costs[-1] == pytest.approx(allowed, rel=0.02)


@pytest.mark.parametrize("steps", [10, 30, 100])
@pytest.mark.parametrize("steps_per_plan", [5, 100])
def test_a_whole_run_on_a_slow_link_keeps_to_the_tolerance(steps, steps_per_plan):
    """The first steps borrow, and a new plan takes over the debt."""
    costs = []
    for step in range(steps):
        if not step % steps_per_plan:
            guard = QualityGuard(TrainSpec(), FLOWS, damage)
            guard.charge(step, sum(costs))
        floors = guard.floors_now(2, steps - step)
        coded = [CodecStats(*f, 8000, 1000, 2 * 4.0**-b, 8000 * 4.0**-b) for f, b in floors.items()]
        guard.observe_step(coded)
        costs.append(sum(map(damage, coded)))
    assert costs[0] > 0.02
    assert sum(costs) / steps == pytest.approx(0.02, rel=0.03)


def test_the_codec_is_light_only_while_it_costs_much_and_the_channel_has_room():
    cheap, costly = CodingEffort(), CodingEffort()
    for _ in range(10):
        cheap.on_step(0.1, 1.0)
        costly.on_step(0.25 if costly.is_light else 0.5, 1.0)
        assert not cheap.decide(channel_is_full=False)
        assert costly.decide(channel_is_full=False)
    assert not costly.decide(channel_is_full=True)


def test_a_step_at_mixed_precisions_counts_by_its_noise():
    def coded(bits):
        return CodecStats(0, True, 1000, 0, 2 * 4.0**-bits, 1000 * 4.0**-bits)

    steady, mixed = (
        QualityGuard(TrainSpec(), FLOWS, damage),
        QualityGuard(TrainSpec(), FLOWS, damage),
    )
    steady.observe(coded(2) + coded(2))
    mixed.observe(coded(2) + coded(8))
    assert mixed.floors == pytest.approx(steady.floors)


def test_floors_stay_within_bounds_whatever_is_measured():
    assert set(settled(TrainSpec(), dict.fromkeys(FLOWS, 1e30))[0].values()) == {8}
    assert min(settled(TrainSpec(), dict.fromkeys(FLOWS, 1e-30))[0].values()) >= 1
    for noise in (0.0, math.nan, math.inf):
        assert (
            settled(TrainSpec(), dict.fromkeys(FLOWS, noise))[0]
            == QualityGuard(TrainSpec(), FLOWS, damage).floors
        )


def test_the_guard_leaves_a_fixed_rate_alone():
    floors, _ = settled(TrainSpec(gradient_bits=0.7), dict.fromkeys(FLOWS, 100))
    assert {bits for flow, bits in floors.items() if flow.backward} == {0.7}


def test_a_node_drops_only_a_late_flow_to_its_floor_and_only_while_it_is_late():
    stuck, fine = Flow(1, False), Flow(0, True)
    flows, rtts = OutgoingFlows(), {stuck: 0.02, fine: 0.02}
    rates, bits = (FlowRate(*stuck, 8, 2.5), FlowRate(*fine, 7, 1.5)), flows.settings.bits
    flows.on_advice(RateAdvice(2, 0.5, rates))
    flows.on_advice(RateAdvice(1, 0.5, (FlowRate(*stuck, 5, 2.5),)))  # overtaken on the way
    assert bits == {stuck: 8, fine: 7}

    flows.on_sent(0.2, stuck, "tensor", 1000)
    flows.on_sent(0.2, fine, "tensor", 1000)
    flows.on_delivered(0.25, fine, "tensor")
    queue, _ = flows.queue_report(1.0, rtts)
    assert (queue.flow, queue.message_bytes) == (stuck, 1000)
    assert queue.wait_s == pytest.approx(0.78, abs=0.01)
    assert bits == {stuck: 2.5, fine: 7}
    assert not flows.is_in_known_fade
    flows.on_advice(RateAdvice(3, 0.5, rates, channel_is_full=True))
    assert bits == {stuck: 2.5, fine: 7}
    assert flows.is_in_known_fade

    flows.on_delivered(1.1, stuck, "tensor")
    flows.queue_report(1.5, rtts)
    flows.on_sent(1.6, stuck, "next", 1000)
    flows.on_delivered(1.65, stuck, "next")
    flows.queue_report(2.0, rtts)
    assert bits == {stuck: 8, fine: 7}
    assert not flows.is_in_known_fade


def test_a_workers_gradient_noise_costs_more_while_the_loss_falls_fast():
    """A tiny GPT-2 whose loss fell from 5.5 to 1.2 in 80 steps lost 0.09 nats to this noise."""
    noisy = CodecStats(0, True, values=1000, size=250, noise=0.088, coarseness=1000 * 4.0**-2)

    def counted(last_loss):
        damage = WorkerDamage(TrainSpec())
        for step in range(1, 81):
            damage.on_step(step, last_loss, 5.5)
        return damage(noisy)

    assert counted(1.2) == pytest.approx(0.09, rel=0.2)
    assert counted(5.3) < 0.015
