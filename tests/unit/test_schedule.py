import random

from hypothesis import given
from hypothesis import strategies as st

from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.schema.plan import Plan, Segment


def test_with_all_inputs_at_hand_backward_passes_go_first():
    plan = Plan((Segment("a", 0, 1, embeds=True, in_flight=2), Segment("b", 1, 2, head=True)))
    schedule = PipelineSchedule(plan, "a", 3, trains=True)
    assert [schedule.take(()), schedule.take(()), schedule.take(())] == [
        (0, 0, False),
        (0, 1, False),
        None,
    ]
    gradients = {Pass(0, microbatch, True) for microbatch in range(3)}
    rest = [schedule.take(gradients) for _ in range(4)]
    assert rest == [(0, 0, True), (0, 1, True), (0, 2, False), (0, 2, True)]
    assert schedule.finished


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.integers(1, 9),
    st.booleans(),
    st.integers(),
)
def test_any_delivery_order_finishes_within_the_limits(limits, microbatches, ring, seed):
    last = len(limits) - 1
    plan = Plan(
        tuple(
            Segment("n0" if ring and i == last else f"n{i}", i, i + 1, i == 0, i == last, limit)
            for i, limit in enumerate(limits)
        )
    )
    schedules = [PipelineSchedule(plan, node, microbatches, trains=True) for node in plan.nodes]
    chance, flying, arrived, held = random.Random(seed), [], set(), [0] * len(limits)
    done = 0
    while not all(schedule.finished for schedule in schedules):
        passes = [each for schedule in schedules if (each := schedule.take(arrived))]
        assert passes or flying, "deadlock"
        for each in passes:
            direction = -1 if each.backward else 1
            done += 1
            held[each.segment] += direction
            assert 0 <= held[each.segment] <= limits[each.segment]
            flying.append(each._replace(segment=each.segment + direction))
        if chance.random() < 0.6 and flying:
            arrived.add(flying.pop(chance.randrange(len(flying))))
    assert done == 2 * microbatches * len(limits)


def test_the_learning_rate_warms_up_then_decays_to_a_tenth():
    rates = [learning_rate(step, 40, 1.0, None) for step in range(1, 41)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1.0, 1.0]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[-1] == 0.1
    assert learning_rate(1, 1, 1.0, None) == 1.0
