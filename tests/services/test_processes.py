"""Runs that end badly, and machines that lack things."""

import signal

import psutil
import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import (
    Cluster,
    assert_refused,
    hecopipe,
    next_steps,
    start_hecopipe,
    wait_until,
)

# What a torch built with USE_DISTRIBUTED=0 lacks, on a board with no NVML.
WITHOUT_DISTRIBUTED = """
import sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(entry, None)
            print("torch.distributed is unavailable", file=sys.stderr)

sys.modules["pynvml"] = None
sys.meta_path.insert(0, Finder())
"""
# As behind a firewall that opens the service's port for TCP only.
DEAF_TO_UDP = """
from hecopipe.link.endpoint import Endpoint
Endpoint._on_datagrams = lambda *_: None
"""
KILLED_AT_ONCE = """
import os, sys
if "node" in sys.orig_argv:
    from hecopipe.node.host import SessionHost
    assert SessionHost.start_hardware
    SessionHost.start_hardware = lambda _: os.kill(os.getpid(), 9)
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_local_run_outlives_its_services_and_is_resumed_after_any_end(
    cluster, tiny_gpt2, text_file, tmp_path
):
    out, steady = tmp_path / "out", tmp_path / "steady"
    options = "--steps=1000000", "--codec=fp32", "--microbatches=2", "--checkpoint-seconds=0.5"
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={out}", "--seq-len=16"

    def end(run, number):
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        errors = run.communicate(timeout=60)[1]
        assert "Traceback" not in errors
        wait_until(lambda: all(map(is_gone, children)), "the services to exit", 30)
        return errors

    # All of these steps are within the warm-up, so the length of the run does not matter to them.
    options += "--warmup-steps=1000000", "--lr=1"
    run = start_hecopipe("train", *files, *options, "--stages=2")
    try:
        next_steps(out, 20)
        for child in psutil.Process(run.pid).children():
            if "--name=stage-0" not in child.cmdline():
                child.kill()
        wait_until(lambda: (out / "logs/scheduler.log").read_text().count(": training") > 1, "it")
        next_steps(out, 60)
        errors = end(run, signal.SIGKILL)
        assert "scheduler has ended, and is started again" in errors
        assert "stage-1 has ended, and is started again" in errors

        reached = len(read_metrics(out))
        run = start_hecopipe("train", "--resume", f"--out={out}", "--stages=1")
        wait_until(lambda: len(read_metrics(out)) > reached, "new steps")
        errors = end(run, signal.SIGTERM)
    finally:
        run.kill()
    lines = read_metrics(out)
    assert run.returncode == 130
    assert "going on from the checkpoint of step" in errors
    assert f"The checkpoint of step {len(lines)} is kept" in errors.splitlines()[-1]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    result = cluster.train(tiny_gpt2, text_file, steady, *options, f"--steps={len(lines)}")
    assert result.returncode == 0, result.stderr
    losses = [line["loss"] for line in read_metrics(steady)]
    assert [line["loss"] for line in lines] == pytest.approx(losses, abs=1e-6)


def test_a_local_run_gives_up_on_a_service_that_keeps_dying(tiny_gpt2, text_file, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLED_AT_ONCE)
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path / 'out'}"
    result = hecopipe("train", *files, "--workers=1", environment={"PYTHONPATH": str(tmp_path)})
    assert_refused(result, "worker-0 was killed; is the machine out of memory?", status=1)


def test_torch_without_distributed_trains(tiny_gpt2, text_file, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_DISTRIBUTED)
    out = tmp_path / "out"
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={out}"
    options = "--stages=2", "--steps=8", "--lr=1e-2"
    result = hecopipe("train", *files, *options, environment={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert "torch.distributed is unavailable" in (out / "logs" / "stage-0.log").read_text()
    assert read_summary(out)["eval_loss"] < read_summary(out)["eval_loss_before"]
    assert not (out / ".hecopipe-work").exists()
    assert not (out / "hecopipe-state").exists()


def test_a_node_whose_link_to_the_scheduler_fails_ends_the_job(tiny_gpt2, text_file, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_scheduler(patch=DEAF_TO_UDP)
        cluster.start_node("alone")
        result = cluster.train(tiny_gpt2, text_file, tmp_path / "out", "--carrier=udp")
    assert_refused(result, "node alone failed", "UDP does not", status=1)
