"""Pipelines whose nodes go, stay away, come back, and are new."""

import os
import re
import signal

import pytest

from hecopipe.bench.runs import read_summary
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import Scenario
from support.cluster import (
    Cluster,
    finish,
    hecopipe,
    is_serving,
    next_steps,
    wait_until,
)
from support.outcomes import LOSSLESS, OFTEN, assert_same_run
from support.traps import TrappedCluster

JOB = *LOSSLESS, "--steps=120"
NO_COPIES = "--checkpoint-seconds=0.01", "--replica-seconds=0"
# With --full the tiny model takes 1.2 MB, and half of it 0.7.
SMALL_DEVICE = """
from hecopipe.core import machine
machine.free_memory_bytes, machine.identity = lambda: 1_100_000, lambda: {!r}
"""


def nodes_of(cluster):
    job = cluster.job()
    return "".join(sorted(job.plan.nodes)) if job.detail == "training" else ""


def await_nodes(cluster, names):
    wait_until(lambda: nodes_of(cluster) == names, f"training on {names}")


def test_two_die_at_once_and_one_in_the_recovery_and_then_all(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, *OFTEN, "--split=1,1,1,1") as run:
        with trapped.slowed():
            next_steps(tmp_path, 1)
            wait_until(lambda: trapped.job().exposure.replica_step, "a copy")
            trapped.arm("c", "restoring")
            for name in "ab":
                trapped.services[name].kill()
            await_nodes(trapped, "d")
            trapped.services["d"].kill()
            wait_until(lambda: "0 of 1 are here" in trapped.job().detail, "it to wait")
            for name in "abcd":
                trapped.start(name, keeps_disk=False)
            await_nodes(trapped, "abcd")
        errors = finish(run)
    assert_same_run(tmp_path, undisturbed_run(*JOB))
    assert all(f"node {name} has stopped" in errors for name in "abcd")
    assert "from the start" not in errors
    assert [stage["blocks"] for stage in read_summary(tmp_path)["stages"]] == [1, 1, 1, 1]


def test_a_spare_steps_in_and_a_node_that_returns_brings_its_checkpoint(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, *NO_COPIES, "--stages=3") as run:
        next_steps(tmp_path, 60)
        with trapped.slowed():
            exposure = trapped.job().exposure
            assert exposure.restart_s < exposure.loss_s
            text = hecopipe("status", f"--scheduler={trapped.scheduler}").stdout
            assert "A restart would now cost job" in text
            trapped.services["b"].kill()
            await_nodes(trapped, "acd")
            assert trapped.job().step < 30
            trapped.start("b")
            wait_until(lambda: trapped.job().step > 55, "the leap forward")
        errors = finish(run)
    assert_same_run(tmp_path, undisturbed_run(*JOB))
    assert "node b is back with a later checkpoint" in errors
    assert read_summary(tmp_path)["steps_redone"] < 45


def test_a_half_written_part_sends_all_back_to_the_checkpoint_before(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, *NO_COPIES, "--stages=4") as run:
        with trapped.slowed():
            next_steps(tmp_path, 20)
            trapped.spring("scheduler", "recording")
            before, newest = sorted(trapped.folder.glob("scheduler/checkpoints/*/*.json"))[-2:]
            part = next(trapped.folder.glob(f"c/checkpoints/{newest.parent.name}/*.safetensors"))
            os.truncate(part, part.stat().st_size // 2)
            trapped.start("scheduler")
        errors = finish(run)
    assert_same_run(tmp_path, undisturbed_run(*JOB))
    assert f"is not whole here: it lacks {part.name}" in errors
    assert f"the checkpoint of step {int(before.parent.name.split('-')[2])}:" in errors


def test_silent_stuck_and_leaving_nodes(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *LOSSLESS, "--steps=160", "--eval-every=50"
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options, *OFTEN) as run:
        with trapped.slowed():
            next_steps(tmp_path, 3)
            with trapped.frozen("a"):
                wait_until(lambda: trapped.status().nodes[0].state == "silent", "silence")
            next_steps(tmp_path, 2)
            with trapped.frozen("b"):
                await_nodes(trapped, "acd")
            await_nodes(trapped, "abcd")

            trapped.spring("c", "backward", "hang")
            await_nodes(trapped, "abd")
            assert trapped.status().nodes[2].state == "stuck"
            wait_until(lambda: not is_serving(trapped.addresses["c"], "liveness"), "its liveness")
            (trapped.traps / "released").touch()
            await_nodes(trapped, "abcd")
            assert is_serving(trapped.addresses["c"], "liveness")

            trapped.services["d"].send_signal(signal.SIGTERM)
            assert trapped.services["d"].wait() == 0
            await_nodes(trapped, "abc")
        errors = finish(run)
    assert_same_run(tmp_path, undisturbed_run(*options))
    assert "node b has been silent for 6 s" in errors
    assert "node c has been stuck" in errors
    assert "to do again" not in errors.partition("node d is leaving")[2]
    assert read_summary(tmp_path)["recoveries"] == 2


@pytest.mark.parametrize(
    ("layout", "point"), [("--stages=1", "backward"), ("--workers=1", "gradient")]
)
def test_a_node_that_dies_at_every_try_ends_the_job(
    trapped, tiny_gpt2, text_file, tmp_path, layout, point
):
    for name in "bcd":
        trapped.services[name].kill()
    wait_until(lambda: sum(n.state == "idle" for n in trapped.status().nodes) == 1, "one node")
    with trapped.running(tiny_gpt2, text_file, tmp_path, *JOB, layout) as run:
        for _ in range(5):
            trapped.spring("a", point)
            trapped.start("a")
        errors = run.communicate(timeout=60)[1]
    assert run.returncode == 1
    assert "5 times since the job last gained a step. Is it out of memory?" in errors


def test_if_the_survivors_cannot_hold_the_model_the_job_waits(tiny_gpt2, text_file, tmp_path):
    with TrappedCluster(tmp_path).start_all("") as cluster:
        out, options = tmp_path / "out", ["--steps=100000", "--full", "--stages=2", *OFTEN]
        with cluster.running(tiny_gpt2, text_file, out, *options, "--batch-size=1"):
            wait_until(lambda: any("0 of 2" in j.detail for j in cluster.status().jobs), "the job")
            for name in "ab":
                cluster.start_node(name, patch=SMALL_DEVICE.format(name))
            next_steps(out, 3)
            cluster.services["b"].kill()
            wait_until(
                lambda: "waiting for another node: a would need" in cluster.job().detail, "it"
            )
            cluster.start_node("new", patch=SMALL_DEVICE.format("new"))
            next_steps(out, 3)
            assert sorted(cluster.job().plan.nodes) == ["a", "new"]


def test_a_newcomer_that_is_too_small_or_fails_does_no_harm(tiny_gpt2, text_file, tmp_path):
    out, tiny = tmp_path / "out", SMALL_DEVICE.format("tiny").replace("1_100_000", "1000")
    with (
        TrappedCluster(tmp_path).start_all("a") as cluster,
        cluster.running(tiny_gpt2, text_file, out, "--steps=100000", *OFTEN),
    ):
        next_steps(out, 1)
        cluster.arm("broken", "restoring", "run out of memory")
        for name, patch in (("tiny", tiny), ("broken", cluster.patch("broken"))):
            cluster.start_node(name, patch=patch)
            text = f"doing without node {name}"
            wait_until(lambda t=text: t in (tmp_path / "scheduler.log").read_text(), text)
            next_steps(out, 3)
        assert nodes_of(cluster) == "a"


def test_two_nodes_that_cannot_reach_each_other_do_not_hold_the_job_for_ever(
    tiny_gpt2, text_file, tmp_path
):
    impatient = "from hecopipe.link import link, probe; link.GIVE_UP_S = 2; probe._TIMEOUT_S = 1"
    with Cluster(tmp_path, Scenario(Rate.constant(100), delay_ms=2), "ab") as cluster:
        cluster.start_scheduler()
        for name in "ab":
            cluster.start_node(name, patch=impatient)
        out = tmp_path / "out"
        with cluster.running(tiny_gpt2, text_file, out, "--steps=100000", "--stages=2", *OFTEN):
            next_steps(out, 3)
            cluster.relay.network.cuts.add(("a", "b"))
            wait_until(lambda: len(nodes_of(cluster)) == 1, "one to go on alone")
            next_steps(out, 3)


def test_one_name_has_one_entry(trapped, tmp_path):
    options = f"--scheduler={trapped.scheduler}", "--name=a", f"--state={tmp_path}"
    twin = hecopipe("node", *options)
    assert twin.returncode == 2
    assert "is named a: use --name" in twin.stderr
    for _ in range(3):
        before = trapped.status().nodes[0].info.incarnation
        del trapped.addresses["a"]  # so on another port
        trapped.start("a")
        wait_until(lambda b=before: trapped.status().nodes[0].info.incarnation != b, "the node")
    assert [node.info.name for node in trapped.status().nodes] == list("abcd")


def test_a_link_too_slow_for_the_copies_is_named_at_the_start(tiny_gpt2, text_file, tmp_path):
    with Cluster(tmp_path, Scenario(Rate.constant(2)), "a") as cluster:
        cluster.start_scheduler()
        cluster.start_node("a", f"--model-dir={tiny_gpt2}")
        options = "--full", "--steps=1", "--checkpoint-seconds=5", "--replica-seconds=10"
        result = cluster.train(tiny_gpt2, text_file, tmp_path / "out", *options)
    # 0.73 MB take 3 s at 2 Mbit/s, and with a tenth of the link, 30 s and the time to send them.
    found = re.search(r"may cost up to (\d+) s of work: a checkpoint is 0.7 MB", result.stderr)
    assert found, result.stderr
    assert int(found[1]) >= 35
