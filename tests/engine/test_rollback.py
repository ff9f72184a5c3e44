"""Pipelines whose nodes go, stay away, come back, and are new."""

import os

import pytest

from hecopipe.core.errors import RetryableError
from hecopipe.schema.status import JobState
from support.virtual.jobs import LOSSLESS, NO_BACKUPS, OFTEN, PIPELINE


def await_nodes(virtual, names):
    virtual.wait_until(lambda: virtual.nodes_in_use == names)


@pytest.mark.parametrize(
    "deaths",
    [
        [("a", "forward"), ("c", "backward"), ("b", "optimizer"), ("a", "stepped")],
        [("c", "writing"), ("b", "written"), ("b", "sending a copy")],
        [("scheduler", point) for point in ("recording", "manifest", "pruning")],
        [("scheduler", "receiving a copy"), ("c", "exporting"), ("scheduler", "results")],
    ],
    ids=["passes", "saving", "committing", "results"],
)
@pytest.mark.parametrize("staleness", ["auto", "1"])
@pytest.mark.slow
def test_a_death_at_any_point_changes_no_weight(virtual, finish_exactly, deaths, staleness):
    length = {"steps": 24, "eval_every": 10}
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, **OFTEN, **length, staleness=staleness)
    virtual.next_steps(3)
    for name, point in deaths:
        trap = virtual.trap(name, point)
        virtual.wait_until(lambda trap=trap: not trap)
        virtual.start(name)
        if point not in ("exporting", "results"):
            virtual.next_steps(1)
    summary = finish_exactly()
    assert summary["recoveries"] == len(deaths)
    assert summary["staleness"] == (staleness == "1")
    assert [each["step"] for each in summary["evaluations"]] == [0, 10, 20, 24]
    virtual.delete()
    virtual.wait(3)
    assert not list(virtual.folder.glob("*/checkpoints/*"))


def test_one_dies_and_one_in_the_recovery_and_then_all(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, **OFTEN, steps=24)
    virtual.wait_until(lambda: virtual.job.status.exposure.replica_step)
    virtual.trap("b", "restoring")
    virtual.kill("a")
    await_nodes(virtual, "c")
    assert virtual.job.status.step > 0
    virtual.kill("c")
    virtual.wait_until(lambda: "0 of 1 are here" in virtual.job.status.detail)
    for name in "abc":
        virtual.start(name, keeps_disk=False)
    virtual.wait_until(lambda: virtual.nodes_in_use)
    assert virtual.job.status.step > 0
    summary = finish_exactly()
    assert all(f"node {name} has stopped" in virtual.notes for name in "abc")
    assert [stage["blocks"] for stage in summary["stages"]] == [1, 1, 1]


def test_a_spare_steps_in_and_a_node_that_returns_brings_its_checkpoint(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **NO_BACKUPS, stages=2, steps=32)
    virtual.next_steps(24)
    assert virtual.job.status.exposure.restart_s < virtual.job.status.exposure.loss_s
    virtual.kill("b")
    await_nodes(virtual, "ac")
    assert virtual.job.status.step == 0
    virtual.start("b")
    assert finish_exactly()["steps_redone"] < 20
    assert "node b is back with a later checkpoint" in virtual.notes


def test_a_half_written_part_sends_all_back_to_the_checkpoint_before(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, **NO_BACKUPS, steps=12)
    virtual.next_steps(8)
    virtual.kill("scheduler")
    before, newest = sorted(virtual.folder.glob("scheduler/checkpoints/*/*.json"))[-2:]
    part = next(virtual.folder.glob(f"c/checkpoints/{newest.parent.name}/*.safetensors"))
    os.truncate(part, part.stat().st_size // 2)
    virtual.start("scheduler")
    finish_exactly()
    assert f"is not whole here: it lacks {part.name}" in virtual.notes
    assert f"the checkpoint of step {int(before.parent.name.split('-')[2])}:" in virtual.notes


def test_a_30_s_outage_costs_no_work(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, steps=12)
    virtual.next_steps(3)
    with virtual.cut("ab", "bc", *(("scheduler", name) for name in "abc")):
        virtual.wait(30)
        assert virtual.job.status.step < 6
    summary = finish_exactly()
    assert (summary["recoveries"], summary["steps_redone"]) == (0, 0)
    assert "node a is silent" in virtual.notes and "node a is back" in virtual.notes


def test_a_frozen_node_is_lost_after_the_grace_period_and_used_again(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **OFTEN, stages=3, steps=32)
    virtual.next_steps(5)
    with virtual.frozen("b"):
        virtual.wait(40)
        assert virtual.job.totals.recoveries == 0
        await_nodes(virtual, "ac")
    await_nodes(virtual, "abc")
    assert finish_exactly()["recoveries"] == 1
    assert "node b has been silent for 45 s" in virtual.notes


def test_a_node_that_leaves_costs_no_step(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, stages=3, steps=24)
    virtual.next_steps(3)
    virtual.terminate("c")
    summary = finish_exactly()
    assert "node c is leaving" in virtual.notes
    assert (summary["recoveries"], summary["replans"], summary["steps_redone"]) == (0, 1, 0)
    assert sorted(stage["node"] for stage in summary["stages"]) == ["a", "b"]


@pytest.mark.parametrize(("layout", "point"), [("stages", "backward"), ("workers", "gradient")])
def test_a_node_that_dies_at_every_try_ends_the_job(virtual, layout, point):
    virtual.start_all("a").submit(**LOSSLESS, **{layout: 1}, steps=12)
    for _ in range(5):
        assert not virtual.job.status.state.is_final
        trap = virtual.trap("a", point)
        virtual.wait_until(lambda trap=trap: not trap)
        virtual.start("a")
    status = virtual.wait_for_end()
    assert status.state is JobState.FAILED
    assert "5 times since the job last gained a step. Is it out of memory?" in status.detail


@pytest.mark.parametrize(
    ("layout", "point"),
    [({"stages": 1}, "forward"), ({"workers": 2, "scheme": "dgd"}, "gradient")],
    ids=["pipeline", "workers"],
)
def test_a_failure_that_repeats_ends_with_its_cause_and_a_checkpoint(
    virtual, finish_exactly, layout, point
):
    def is_step_8(running, *_):
        return running._request.step == 8 if point == "forward" else virtual.job.status.step == 7

    virtual.start_all("ab").submit(**LOSSLESS, **layout, steps=12)
    jam = virtual.trap("a b", point, RetryableError("it is jammed"), when=is_step_8, times=99)
    status = virtual.wait_for_end()
    assert status.state is JobState.FAILED
    assert "it is jammed: that is 5 times" in status.detail
    assert status.exposure.checkpoint_step == 7
    jam.clear()
    virtual.resume(**LOSSLESS, **layout, steps=12)
    finish_exactly()
    assert "going on from the checkpoint of step 7" in virtual.notes


def test_if_the_survivors_cannot_hold_the_model_the_job_waits(virtual):
    virtual.memory_bytes = dict.fromkeys("abc", 130_000)
    options = LOSSLESS | OFTEN | {"batch_size": 1, "full": True, "stages": 2, "steps": 1000}
    virtual.start_all("ab").submit(**options)
    virtual.next_steps(3)
    virtual.kill("b")
    virtual.wait_until(lambda: "waiting for another node: a would" in virtual.job.status.detail)
    virtual.start("c")
    virtual.next_steps(3)
    assert virtual.nodes_in_use == "ac"


def test_a_newcomer_that_is_too_small_or_fails_does_no_harm(virtual):
    virtual.memory_bytes["tiny"] = 1000
    virtual.start_all("a").submit(**LOSSLESS, **OFTEN, pipeline=True, steps=1000)
    virtual.next_steps(1)
    virtual.trap("broken", "restoring", MemoryError())
    for name in ("tiny", "broken"):
        virtual.start(name)
        virtual.wait_until(lambda name=name: f"doing without node {name}" in virtual.notes)
        virtual.next_steps(3)
        assert virtual.nodes_in_use == "a"


def test_two_nodes_that_cannot_reach_each_other_do_not_hold_the_job_for_ever(virtual):
    virtual.start_all("ab").submit(**LOSSLESS, **OFTEN, stages=2, steps=1000)
    virtual.next_steps(3)
    with virtual.cut("ab"):
        virtual.wait_until(lambda: len(virtual.nodes_in_use) == 1)
        virtual.next_steps(3)
    assert "no answer for 60 s" in virtual.notes
