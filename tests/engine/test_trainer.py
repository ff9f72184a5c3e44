"""The training loop and the checkpoint path, under each sync strategy."""

import errno

import pytest

from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.scheduler.placement import planning
from hecopipe.schema.status import JobState
from support.virtual.jobs import LOSSLESS, OFTEN, PIPELINE, WORKERS

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")
NO_MEMORY = RuntimeError("DefaultCPUAllocator: can't allocate memory")  # as torch says it

layouts = pytest.mark.parametrize("layout", [PIPELINE, WORKERS], ids=["pipeline", "workers"])


@layouts
def test_steps_rates_and_evaluations_follow_the_options(virtual, finish_exactly, layout):
    virtual.start_all("abc").submit(**LOSSLESS, **layout, steps=8, eval_every=3)
    summary = finish_exactly()
    assert [each["step"] for each in summary["evaluations"]] == [0, 3, 6, 8]
    rates = [learning_rate(step, 8, 1e-3, None) for step in range(1, 9)]
    assert [each.lr for each in virtual.metrics()] == pytest.approx(rates)
    assert (summary["recoveries"], summary["steps_redone"]) == (0, 0)


@layouts
def test_a_stopped_job_saves_its_last_step_and_repeats_none(virtual, finish_exactly, layout):
    options = LOSSLESS | layout | {"steps": 12}
    virtual.start_all("abc").submit(**options)
    virtual.next_steps(3)
    virtual.stop()
    status = virtual.job.status
    assert status.state is JobState.STOPPED
    assert 3 <= status.step == status.exposure.checkpoint_step < 12
    virtual.start("scheduler")
    virtual.resume(**options)
    assert finish_exactly()["steps_redone"] == 0


@layouts
def test_a_restart_costs_no_more_than_the_checkpoint_interval(virtual, layout):
    virtual.start_all("abc").submit(**LOSSLESS, **layout, steps=100, checkpoint_seconds=2)
    virtual.next_steps(6)
    for _ in range(14):
        virtual.next_steps(1)
        assert virtual.job.status.exposure.restart_s <= 2
    assert 0 < virtual.job.status.exposure.checkpoint_step < virtual.job.status.step


def test_a_link_too_slow_for_backups_is_named_with_what_a_loss_may_cost(virtual, monkeypatch):
    monkeypatch.setattr(planning, "_UNMEASURED_MBIT", 0.1)
    goals = {"checkpoint_seconds": 5, "replica_seconds": 10}
    virtual.start_all("a").submit(**LOSSLESS, **goals, stages=1, steps=1)
    virtual.finish()
    # 36,864 bytes take 2.95 s: 29.5 s between backups, 5 s to a checkpoint, and 10.6 s to send it.
    assert "a lost node may cost up to 45 s of work" in virtual.notes


@layouts
def test_a_job_that_diverges_keeps_only_sound_checkpoints(virtual, layout):
    virtual.start_all("abc").submit(**LOSSLESS | {"lr": 1e30}, **layout, **OFTEN, steps=20)
    status = virtual.wait_for_end()
    assert (status.state, "diverged" in status.detail) == (JobState.FAILED, True)
    assert virtual.job.catalog.furthest_step < max(1, status.step)


@pytest.mark.parametrize(
    ("layout", "victim", "point", "error", "words"),
    [
        (PIPELINE, "b", "writing", DISK_FULL, ["node b", "the disk is full"]),
        (PIPELINE, "scheduler", "manifest", DISK_FULL, ["the disk is full"]),
        (PIPELINE, "c", "backward", NO_MEMORY, ["node c", "out of memory"]),
        (WORKERS, "scheduler", "writing", DISK_FULL, ["the disk is full"]),
    ],
)
def test_a_failure_keeps_the_last_good_checkpoint(
    virtual, finish_exactly, layout, victim, point, error, words
):
    options = LOSSLESS | layout | OFTEN | {"steps": 12}
    virtual.start_all("abc").submit(**options)
    virtual.wait_until(lambda: virtual.job.catalog.furthest_step)
    virtual.trap(victim, point, error)
    status = virtual.wait_for_end()
    assert status.state is JobState.FAILED
    assert all(word in status.detail for word in words)
    virtual.resume(**options)
    finish_exactly()
    assert f"from the checkpoint of step {status.exposure.checkpoint_step}" in virtual.notes
