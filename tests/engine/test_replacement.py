"""Coded jobs whose workers or scheduler die."""

import pytest

from hecopipe.schema.status import JobState
from support.virtual.jobs import LOSSLESS, OFTEN

POINTS = "optimizer", "stepped", "writing", "written", "recording", "manifest", "pruning"


@pytest.mark.parametrize(
    ("scheme", "points"), [("dgd", POINTS), ("gc-fr", POINTS[:1]), ("gc-cr", POINTS[5:6])]
)
@pytest.mark.slow
def test_an_exact_scheme_outlives_any_death(virtual, finish_exactly, scheme, points):
    virtual.start_all("ab").submit(**LOSSLESS, **OFTEN, workers=2, scheme=scheme, steps=32)
    for name, point in [("a", "gradient"), *(("scheduler", point) for point in points)]:
        virtual.next_steps(2)
        trap = virtual.trap(name, point)
        virtual.wait_until(lambda trap=trap: not trap)
        virtual.start(name)
    assert finish_exactly()["steps_redone"] < 4 * len(points)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["pgc-fresh", "pgc-cr", "is-sgd"])
def test_a_scheme_that_depends_on_the_order_of_arrival_ends_near_its_undisturbed_loss(
    virtual, scheme
):
    options = LOSSLESS | OFTEN | {"workers": 4, "scheme": scheme, "full": True, "lr": 1e-2}
    virtual.start_all("abcd").submit(**options, steps=40)
    undisturbed = virtual.finish()
    virtual.delete()
    virtual.job_id = "4567abcd"
    virtual.submit(**options, steps=40)
    for name, point in (("b", "gradient"), ("scheduler", "stepped")):
        virtual.next_steps(4)
        trap = virtual.trap(name, point)
        virtual.wait_until(lambda trap=trap: not trap)
        virtual.start(name)
    assert undisturbed["eval_loss"] < undisturbed["eval_loss_before"] - 1
    assert virtual.finish()["eval_loss"] == pytest.approx(undisturbed["eval_loss"], abs=0.05)
    assert [each.step for each in virtual.metrics()] == list(range(1, 41))


def test_a_lost_workers_partitions_go_to_the_others_and_then_to_a_newcomer(virtual, finish_exactly):
    virtual.start_all("ab").submit(**LOSSLESS, workers=2, scheme="dgd", steps=32)
    virtual.next_steps(2)
    virtual.kill("b")
    virtual.wait_until(lambda: "a takes on partition 1 as well" in virtual.notes)
    virtual.next_steps(2)
    virtual.start("c")
    summary = finish_exactly()
    assert (summary["recoveries"], summary["steps_redone"]) == (1, 0)
    held = {each["node"]: len(each["partitions"]) for each in summary["workers"]}
    assert held == {"a": 1, "b": 0, "c": 1}


def test_a_frozen_worker_holds_nobody_up(virtual):
    virtual.start_all("abcd").submit(**LOSSLESS, workers=4, stragglers=1, steps=1000)
    virtual.next_steps(3)
    with virtual.frozen("b"):
        started = virtual.loop.time()
        virtual.next_steps(12)
        assert virtual.loop.time() - started < 3
        assert {each.stragglers for each in virtual.metrics()[-10:]} == {("b",)}


def test_a_step_that_fails_on_every_worker_ends_the_job_with_a_checkpoint(virtual):
    virtual.start_all("abc").submit(**LOSSLESS, workers=2, scheme="dgd", steps=12)
    virtual.next_steps(3)
    virtual.trap("a b c", "gradient", MemoryError(), times=99)
    status = virtual.wait_for_end()
    assert (status.state, "out of memory" in status.detail) == (JobState.FAILED, True)
    assert status.exposure.checkpoint_step == status.step >= 3
