"""Real schedulers that start with an empty folder, while `train` follows the job."""

import re
import shutil

import pytest

from hecopipe.bench.runs import read_metrics
from support.cluster import finish, next_steps, wait_until
from support.models import assert_same_weights, load
from support.outcomes import LOSSLESS

JOB = *LOSSLESS, "--steps=120"
OFTEN = "--checkpoint-seconds=0.01", "--replica-seconds=0.01"


@pytest.mark.parametrize("layout", [("--stages=2",), ("--workers=2", "--scheme=dgd")], ids=str)
def test_an_empty_scheduler_takes_over_and_then_the_old_one_comes_back(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path, layout
):
    def wait_until_safe(step):
        next_steps(out, 1)
        wait_until(lambda: trapped.job().exposure.mirror_step >= step, f"step {step} to be safe")

    state, aside, out = trapped.folder / "scheduler", tmp_path / "aside", tmp_path / "run"
    with trapped.running(tiny_gpt2, text_file, out, *JOB, *OFTEN, *layout) as run:
        with trapped.slowed():
            wait_until_safe(10)
            trapped.services["scheduler"].kill()
            shutil.move(state, aside)
            trapped.start("scheduler")
            wait_until_safe(later := len(read_metrics(out)) + 15)
            trapped.services["scheduler"].kill()
            shutil.rmtree(state)
            shutil.move(aside, state)
            trapped.start("scheduler")
        errors = finish(run)
    origins = re.findall(r"going on from (?:the checkpoint of step (\d+)|the start)", errors)
    assert "has taken the job over" in errors
    assert int(origins[0]) >= 10 and int(origins[-1]) >= later
    assert_same_weights(load(out / "model"), load(undisturbed_run(*JOB) / "model"), tolerance=1e-5)
    assert [line["step"] for line in read_metrics(out)] == list(range(1, 121))


def test_the_client_uploads_again_what_no_node_has(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, *OFTEN, "--stages=2") as run:
        with trapped.slowed():
            next_steps(tmp_path, 20)
            trapped.services["scheduler"].kill()
            for path in trapped.folder.glob("*/files/*"):
                if path.read_bytes() == text_file.read_bytes():
                    path.unlink()
            trapped.start("scheduler", keeps_disk=False)
        assert "no node here has it" in finish(run)
    expected = undisturbed_run(*JOB)
    assert_same_weights(load(tmp_path / "model"), load(expected / "model"), tolerance=1e-6)
