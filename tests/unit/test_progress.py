from types import SimpleNamespace

from hecopipe.cli import progress
from hecopipe.schema.status import LOCAL_STEPS_REASON, JobState, JobStatus, JobUpdate, StepMetrics


def test_a_log_gets_each_phase_and_a_transfer_only_now_and_then(capsys, monkeypatch):
    details = {
        0: "loading the stages",
        1: "node a has 823 B of 6.72 MB",
        2: "node b has 3.16 MB of 6.59 MB",
        3: "node a has 3.16 MB of 6.72 MB",
        7: "node b has 6.59 MB of 6.59 MB",
        8: "measuring held-out loss before training",
    }
    display = progress.ProgressDisplay("tokens")
    for now, detail in details.items():
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=now: now))
        display.on_update(JobUpdate(JobStatus("id", "model", JobState.TRAINING, detail), (), ()))
    assert capsys.readouterr().err.splitlines() == [details[now] for now in (0, 1, 7, 8)]


def test_a_burst_of_local_steps_after_an_outage_is_not_shown_as_speed(capsys):
    ends_s = [5, 10, *[70] * 12]
    steps = tuple(
        StepMetrics(step, 1.0, 500, end_s, *[0] * 8, reason=LOCAL_STEPS_REASON)
        for step, end_s in enumerate(ends_s, 1)
    )
    job = JobStatus("id", "model", JobState.TRAINING, "training", step=14, steps=26)
    progress.ProgressDisplay("tokens").on_update(JobUpdate(job, steps, ()))
    assert "100 tokens/s  0:01:00 left" in capsys.readouterr().err
