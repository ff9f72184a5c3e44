import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.pipeline.waiting import LinkWaitMeter
from hecopipe.schema.plan import Plan, Segment


def test_with_all_inputs_at_hand_backward_passes_go_first():
    plan = Plan((Segment("a", 0, 1, embeds=True, in_flight=2), Segment("b", 1, 2, head=True)))
    schedule = PipelineSchedule(plan, "a")
    schedule.add(0, 3, trains=True)
    assert [schedule.take(()) for _ in range(3)] == [Pass(0, 0, False), Pass(0, 1, False), None]
    gradients = {Pass(0, microbatch, True) for microbatch in range(3)}
    rest = [schedule.take(gradients)[:3] for _ in range(4)]
    assert rest == [(0, 0, True), (0, 1, True), (0, 2, False), (0, 2, True)]
    assert schedule.is_finished(0)


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.lists(st.integers(1, 9), min_size=1, max_size=2),
    st.sampled_from(["line", "ring", "shared head"]),
    st.integers(1, 3),
    st.integers(),
)
def test_any_delivery_order_finishes_within_the_limits(limits, steps, shape, slices, seed):
    last, limits = len(limits) - 1, [slices * each for each in limits]
    heads = (last, last - 1) if shape == "shared head" else (last,)
    nodes = [*map(str, range(last)), str(last) if shape == "line" else "0"]
    segments = (Segment(nodes[i], i, i + 1, i == 0, i in heads, n) for i, n in enumerate(limits))
    plan = Plan(tuple(segments), slices=slices)
    schedules = [PipelineSchedule(plan, node) for node in plan.nodes]
    for schedule, (index, microbatches) in product(schedules, enumerate(steps)):
        schedule.add(index, microbatches, trains=True)
    chance, flying, arrived, held = random.Random(seed), [], set(), [0] * len(limits)
    done = []
    while not all(each.is_finished(len(steps) - 1) for each in schedules):
        passes = [each for schedule in schedules if (each := schedule.take(arrived))]
        assert passes or flying, "deadlock"
        for each in passes:
            done.append(each)
            held[each.segment] += -1 if each.backward else 1
            assert 0 <= held[each.segment] <= limits[each.segment]
            flying.append(each.onward)
        if chance.random() < 0.6 and flying:
            arrived.add(flying.pop(chance.randrange(len(flying))))
    routes = (plan.last_segment(n) + 1 for count in steps for n in range(count * slices))
    assert len(done) == len(set(done)) == 2 * sum(routes)


def test_only_idle_time_with_a_tensor_on_the_link_is_waiting_for_the_link():
    meter, offset_s = LinkWaitMeter(), 500
    meter.on_tensor(10.01, "a", 10 + offset_s, 0.02)
    meter.on_advance(11, worked=False)
    meter.on_advance(12, worked=False)
    meter.on_tensor(15, "a", 14 + offset_s, 0.02)
    assert meter.take_waited_s() == pytest.approx(1)
    meter.on_advance(16, worked=True)
    meter.on_advance(19.5, worked=False)
    meter.on_tensor(20, "a", 17 + offset_s, 0.02)
    assert meter.take_waited_s() == pytest.approx(0.5)


def test_the_learning_rate_warms_up_then_decays_to_a_tenth():
    rates = [learning_rate(step, 40, 1.0, None) for step in range(1, 41)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[-1] == 0.1
    assert learning_rate(1, 1, 1.0, None) == 1.0
