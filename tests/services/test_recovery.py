"""Real nodes that are silent, stuck or leaving. tests/engine has the other failures."""

import re
import signal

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


def nodes_of(cluster):
    job = cluster.job()
    return "".join(sorted(job.plan.nodes)) if job.detail == "training" else ""


def await_nodes(cluster, names):
    wait_until(lambda: nodes_of(cluster) == names, f"training on {names}")


def test_silent_stuck_and_leaving_nodes(trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path):
    options = *LOSSLESS, "--steps=160", "--eval-every=50"
    with trapped.running(tiny_gpt2, text_file, tmp_path, *options, *OFTEN) as run:
        with trapped.slowed():
            next_steps(tmp_path, 3)
            text = hecopipe("status", f"--scheduler={trapped.scheduler}").stdout
            assert "A restart would now cost job" in text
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
    assert "node d is leaving" in errors
    assert (read_summary(tmp_path)["replans"], read_summary(tmp_path)["recoveries"]) == (3, 2)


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
    assert int(found[1]) >= 35  # a busy machine measures a slower link; tests/engine has the figure
