"""What a job's recent speed and bottleneck are said to be."""

import pytest

from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.scheduler.state.pace import PaceWindow
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import JobState, JobStatus

PLAN = make_plan({"a": 2, "b": 2}, ring=False)
JOB = JobStatus("0", "m", JobState.TRAINING, "training", step=10, steps=30, plan=PLAN)


@pytest.mark.parametrize(("pause_s", "is_recovery"), [(4, True), (30, False)])
def test_a_pause_is_not_blamed_on_the_stages_or_links(pause_s, is_recovery):
    window = PaceWindow(totals := Totals())

    def step(seconds):
        totals.seconds, totals.steps_run = totals.seconds + seconds, totals.steps_run + 1
        totals.compute_s["a"] = 0.9 * totals.steps_run
        window.on_step(100, comes_in_bursts=False)
        return window.pace(JOB, TrainSpec(), [])

    before = [step(1) for _ in range(3)][-1]
    assert before.left_s == 20
    assert "a faster link would gain little" in before.cause
    if is_recovery:
        window.skip_step()
    assert step(pause_s).cause == "It is going on after a pause."
    after = step(1)
    assert (after.cause, after.tokens_per_s) == (before.cause, 100)
