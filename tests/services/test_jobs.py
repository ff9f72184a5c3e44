"""Stopping, resuming, detaching and queueing; and failures that must keep a checkpoint."""

import json
import shutil
import signal

import pytest

from hecopipe.bench.coding.tasks import digits
from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import assert_refused, finish, hecopipe, next_steps, start_hecopipe, wait_until
from support.images import write_folder, write_resnet
from support.outcomes import LOSSLESS, OFTEN, ON_WORKERS, assert_same_run

JOB = *LOSSLESS, "--steps=40", "--full"


def resume(out, *options):
    return hecopipe("train", "--resume", f"--out={out}", *options)


def test_ctrl_c_saves_and_four_stages_resume_on_three_devices(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    model = shutil.copytree(tiny_gpt2, tmp_path / "model")
    data, out = shutil.copy(text_file, tmp_path / "text.txt"), tmp_path / "out"
    with trapped.running(model, data, out, *JOB) as run:
        with trapped.slowed():
            next_steps(out, 3)
            for _ in range(2):  # as when it is sent to a process and to its group
                run.send_signal(signal.SIGINT)
            errors = run.communicate(timeout=60)[1]
        step = len(read_metrics(out))
        assert run.returncode == 130
        assert f"The checkpoint of step {step} is kept: `train --resume`" in errors.splitlines()[-1]
        trapped.services["a"].kill()

        assert_refused(trapped.train(model, data, out), "--resume or --overwrite")
        assert_refused(resume(out, "--seed=1"), "--seed was 0")
        assert_refused(resume(out, "--steps=2"), f"{step} steps are done")
        data.write_text(text_file.read_text() + "more")
        assert_refused(resume(out), "the data has changed", "text.txt")
        (model / "config.json").write_text((model / "config.json").read_text() + "\n")
        assert_refused(resume(out), "the model has changed", "config.json")

        result = resume(out, f"--model={tiny_gpt2}", f"--data={text_file}", "--steps=40")
    assert result.returncode == 0, result.stderr
    assert_same_run(out, undisturbed_run(*JOB))
    assert (len(read_summary(out)["stages"]), read_summary(out)["steps_redone"]) == (3, 0)
    assert resume(out).stdout == result.stdout
    assert_refused(resume(out, "--steps=30"), "40 steps are done")
    assert_refused(resume(tmp_path / "nowhere"), "no run to resume")


def test_detach_queue_stop_and_attach(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    scheduler, outs = f"--scheduler={trapped.scheduler}", [tmp_path / "a", tmp_path / "b"]
    options = [*ON_WORKERS, "--workers=4", "--scheme=dgd"], JOB

    def states():
        return [
            (j["id"], j["state"]) for j in json.loads(hecopipe("jobs", scheduler, "--json").stdout)
        ]

    assert_refused(trapped.train(tiny_gpt2, text_file, outs[0], "--detach", "--stages=9"), "9")
    with trapped.slowed():
        first, second = (
            trapped.train(tiny_gpt2, text_file, out, *each, "--detach").stdout.strip()
            for out, each in zip(outs, options, strict=True)
        )
        watcher = start_hecopipe("attach", f"--out={outs[0]}")
        next_steps(outs[0], 3)
        watcher.send_signal(signal.SIGINT)
        assert "the job goes on" in watcher.communicate(timeout=60)[1]
        trapped.services["scheduler"].send_signal(signal.SIGTERM)
        assert trapped.services["scheduler"].wait() == 0
        trapped.start("scheduler")
        wait_until(lambda: states() == [(first, "training"), (second, "queued")], "both jobs")
        assert_refused(hecopipe("stop", scheduler), first, second)
        assert_refused(resume(outs[0], "--lr=1"), "running with other options")
        assert_refused(hecopipe("jobs", scheduler, f"--delete={first}"), "stop it", status=1)
        assert "stopped" in hecopipe("stop", first, scheduler).stdout

    elsewhere = hecopipe("attach", second, scheduler, f"--out={tmp_path / 'elsewhere'}")
    assert elsewhere.returncode == 0, elsewhere.stderr
    for command, out in ((["train", "--resume"], outs[0]), (["attach"], outs[1])):
        finish(start_hecopipe(*command, f"--out={out}"))
    for out, each in zip([*outs, tmp_path / "elsewhere"], [*options, JOB], strict=True):
        assert_same_run(out, undisturbed_run(*each))
    assert read_summary(outs[0])["steps_redone"] == 0
    assert states() == []


@pytest.mark.parametrize(
    ("victim", "point", "action", "words"),
    [
        ("b", "writing", "fill the disk", ["node b", "the disk is full"]),
        ("d", "optimizer", "turn to nan", ["diverged", "step"]),
    ],
)
def test_a_failure_keeps_the_last_good_checkpoint(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path, victim, point, action, words
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, *OFTEN) as run:
        with trapped.slowed():
            next_steps(tmp_path, 1)
            wait_until(lambda: trapped.job().exposure.checkpoint_step, "a checkpoint")
            trapped.spring(victim, point, action)
            error = run.communicate(timeout=60)[1].splitlines()[-1]
        assert run.returncode == 1
        kept = trapped.job().exposure.checkpoint_step
        assert all(word in error for word in [*words, f"checkpoint of step {kept} is kept"]), error
        result = resume(tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"going on from the checkpoint of step {kept}" in result.stderr
    assert_same_run(tmp_path, undisturbed_run(*JOB))


def test_batch_norm_statistics_outlive_the_scheduler(trapped, cluster, tmp_path):
    data, model = write_folder(tmp_path / "data", digits()[1]), write_resnet(tmp_path / "resnet")
    options = f"--model={model}", f"--data={data}", "--workers=2", "--scheme=dgd", "--codec=fp32"
    options += "--steps=16", "--batch-size=16", "--image-size=16", *OFTEN
    outs = tmp_path / "disturbed", tmp_path / "undisturbed"
    runs = [
        start_hecopipe("train", f"--scheduler={where.scheduler}", f"--out={out}", *options)
        for where, out in zip((trapped, cluster), outs, strict=True)
    ]
    with trapped.slowed():
        next_steps(outs[0], 6)
        trapped.spring("scheduler", "stepped")
    trapped.start("scheduler")
    assert "going on from the checkpoint" in finish(runs[0])
    finish(runs[1])
    assert len({(out / "model/model.safetensors").read_bytes() for out in outs}) == 1


def test_overwriting_an_unfinished_run_ends_its_job(trapped, tiny_gpt2, text_file, tmp_path):
    old = trapped.train(tiny_gpt2, text_file, tmp_path, "--steps=100000", "--detach").stdout.strip()
    wait_until(lambda: trapped.job().step, "a step")
    assert_refused(trapped.train(tiny_gpt2, text_file, tmp_path, "--overwrite", "--stages=9"))
    assert json.loads((tmp_path / "run.json").read_text())["job"] == old == trapped.job().id
    assert trapped.train(tiny_gpt2, text_file, tmp_path, "--overwrite", "--steps=2").returncode == 0
    assert trapped.status().jobs == ()


def test_two_schedulers_cannot_share_a_state(trapped):
    options = "--listen=127.0.0.1:0", f"--state={trapped.folder / 'scheduler'}"
    assert_refused(hecopipe("scheduler", *options), "another scheduler")


def test_ctrl_c_saves_when_nobody_reads_the_output(trapped, tiny_gpt2, text_file, tmp_path):
    with trapped.running(tiny_gpt2, text_file, tmp_path, "--steps=100000", "--workers=2") as run:
        next_steps(tmp_path, 1)
        run.stderr.close()
        run.send_signal(signal.SIGHUP)
        run.wait(60)
        assert trapped.job().exposure.checkpoint_step == len(read_metrics(tmp_path))
