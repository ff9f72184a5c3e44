from types import SimpleNamespace

from hecopipe.cli import progress
from hecopipe.schema.status import JobState, JobStatus, JobUpdate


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
