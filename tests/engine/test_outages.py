"""Outages that are longer than any of the usual limits."""

import pytest

from hecopipe.schema.status import JobState
from support.virtual.jobs import LOSSLESS, OFTEN, PIPELINE, WORKERS

EVERY_LINK = "ab", "bc", "ac", *(("scheduler", name) for name in "abc")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [PIPELINE, WORKERS], ids=["pipeline", "workers"])
def test_a_quarter_of_an_hour_without_a_network_costs_no_work(virtual, finish_exactly, layout):
    virtual.start_all("abc").submit(**LOSSLESS, **layout, steps=12)
    virtual.next_steps(3)
    with virtual.cut(*EVERY_LINK):
        virtual.wait(900)
        assert "none can be heard" in virtual.job.status.waits_for
    summary = finish_exactly()
    assert (summary["recoveries"], summary["steps_redone"]) == (0, 0)
    assert virtual.notes.count("waiting for the network or the nodes") == 1


def test_an_outage_while_the_stages_load_fails_no_job(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, steps=4)
    with virtual.cut(*EVERY_LINK):
        virtual.wait(200)
        assert virtual.job.status.state is JobState.LOADING
    finish_exactly()


def test_a_node_that_keeps_going_out_of_reach_fails_no_job(virtual, finish_exactly):
    """It is the only stage, and goes each time before the job gains a step."""
    virtual.slowness = {"a": 20}
    virtual.start_all("a", grace_s=5).submit(**LOSSLESS, **OFTEN, stages=1, steps=8)
    virtual.next_steps(3)
    virtual.start("b", role="worker")
    for _ in range(6):
        virtual.wait_until(lambda: virtual.nodes_in_use)
        with virtual.cut(("a", "scheduler")):
            virtual.wait(10)
    assert finish_exactly()["recoveries"] == 6


@pytest.mark.parametrize("cause", ["the network", "nodes: 0 of 1"])
def test_a_job_waits_no_longer_than_its_user_lets_it(virtual, finish_exactly, cause):
    options = LOSSLESS | OFTEN | {"stages": 1, "steps": 12, "wait_seconds": 100}
    virtual.start_all("a").submit(**options)
    virtual.next_steps(6)
    with virtual.cut(*EVERY_LINK * (cause == "the network")):
        if cause != "the network":
            virtual.kill("a")
        virtual.wait(95)
        assert not virtual.job.status.state.is_final
        virtual.wait(15)
    status = virtual.job.status
    assert status.state is JobState.FAILED
    assert f"gave up after 100 s of waiting for {cause}" in status.detail
    virtual.start("a")
    virtual.resume(**options)
    assert finish_exactly()["steps_redone"] < 3
