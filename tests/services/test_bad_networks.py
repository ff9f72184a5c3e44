"""Whole jobs over the emulated network."""

import threading

import psutil
import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.emulator.network import Network
from hecopipe.emulator.scenario import SCENARIOS
from support.cluster import (
    Cluster,
    assert_refused,
    hecopipe,
    is_serving,
    start_hecopipe,
    wait_until,
)

NODES = ["a", "b", "c"]
LOSSLESS = ["--full", "--codec=fp32", "--split=1,2,1", "--batch-size=24", "--lr=1e-3", "--steps=5"]
# Where each scenario is at its worst, since a test run is over in a second or two.
WORST_AT_S = {"mobility": 9.5, "mobility-loss": 9.5, "obstruction": 14.0}

# Keepalive every 0.3 s, and a first pass that holds the interpreter for more than ten of those.
SLOW_STEP = """
import pathlib, sys, time
from hecopipe.rpc import channel
options = dict(channel._OPTIONS) | {"grpc.keepalive_time_ms": 300}
channel._OPTIONS = tuple(options.items())
from hecopipe.training.updates.optimizer import Optimizer
step, flag = Optimizer.step, pathlib.Path(folder, "busy")

def slow_step(*arguments):
    flag.touch()
    end = time.monotonic() + 5
    while time.monotonic() < end:
        pass
    flag.unlink()
    step(*arguments)

Optimizer.step = slow_step
"""


def weights(out):
    shards = sorted((out / "model").glob("*.safetensors"))
    assert shards
    return [shard.read_bytes() for shard in shards]


@pytest.fixture(scope="module")
def undisturbed(cluster, tiny_gpt2, text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    assert cluster.train(tiny_gpt2, text_file, out, *LOSSLESS).returncode == 0
    return out


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("emulated"), SCENARIOS["stable"], NODES) as cluster:
        cluster.start_scheduler()
        for name in NODES:
            cluster.start_node(name)
        cluster.wait_for_nodes(len(NODES))
        yield cluster, cluster.relay


@pytest.mark.parametrize("carrier", ["udp", "grpc"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_no_scenario_changes_the_weights(
    emulated, undisturbed, tiny_gpt2, text_file, tmp_path, name, carrier
):
    cluster, relay = emulated
    swapped = threading.Event()

    def swap():
        # Between jobs only heartbeats fly, and one that is lost here is sent again.
        relay.network = Network(SCENARIOS[name], seed=1)
        swapped.set()

    relay._loop.call_soon_threadsafe(swap)
    swapped.wait()
    run = start_hecopipe(
        *cluster.train_arguments(tiny_gpt2, text_file, tmp_path, *LOSSLESS, f"--carrier={carrier}")
    )
    for line in run.stderr:
        if line == "training\n":
            zero = relay._loop.time() - WORST_AT_S.get(name, 0)
            relay._loop.call_soon_threadsafe(relay.network.begin, zero)
    assert run.wait() == 0, line
    assert weights(tmp_path) == weights(undisturbed)
    assert {link["carrier"] for link in read_summary(tmp_path)["links"]} == {carrier}
    if name == "obstruction":  # the steps waited for the fade to end
        assert read_metrics(tmp_path)[-1]["seconds"] > 1
    else:
        assert (relay.network.bytes["lost"] > 0) == ("loss" in name)


def test_a_step_of_ten_keepalive_periods_breaks_nothing(tiny_gpt2, text_file, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_scheduler()
        node = cluster.start_node("slow", patch=f"folder = {str(tmp_path)!r}{SLOW_STEP}")
        scheduler_port = cluster.addresses["scheduler"].port

        def connections():
            found = psutil.Process(node.pid).net_connections("tcp")
            return {
                each.laddr for each in found if each.raddr and each.raddr.port == scheduler_port
            }

        options = "--steps=1", "--carrier=grpc"
        run = start_hecopipe(
            *cluster.train_arguments(tiny_gpt2, text_file, tmp_path / "out", *options)
        )
        wait_until((tmp_path / "busy").exists, "the slow step")
        before, checks = connections(), 0
        while (now := connections()) and (tmp_path / "busy").exists():
            assert now <= before  # the test of the paths may still have had one
            assert len(now) >= 2  # for the heartbeats and the link
            assert is_serving(cluster.addresses["slow"])
            assert cluster.status().nodes[0].state == "busy"
            checks += 1
        errors = run.communicate()[1]
    assert run.returncode == 0, errors
    assert checks > 10


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--scenario=storm"], "mobility-loss"),
        (["--scenario=loss", "--scheduler=127.0.0.1:1"], "local run"),
    ],
)
def test_a_scenario_that_cannot_be_used_is_refused(tiny_gpt2, text_file, tmp_path, options, word):
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path}"
    assert_refused(hecopipe("train", *files, *options), word)
