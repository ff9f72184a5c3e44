"""`start`, `join` and the commands around them, on devices that are network namespaces."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from hecopipe.bench.pairing.devices import Devices
from hecopipe.bench.pairing.lan import Lan
from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import assert_refused
from support.models import assert_same_weights, load
from support.outcomes import LOSSLESS

JOB = *LOSSLESS, "--steps=120"


@pytest.fixture
def lan():
    with ExitStack() as stack:
        try:
            lan = stack.enter_context(Lan("abcd"))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs root and iproute2")
        yield lan


@pytest.fixture
def devices(tmp_path, lan):
    with Devices(tmp_path, lan) as devices:
        yield devices


def members(devices, device):
    return {
        each["name"]: each for each in json.loads(devices.run(device, "members", "--json").stdout)
    }


def test_a_job_outlives_new_addresses_and_the_first_devices_disk(
    devices, lan, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    def wait_for_step(step):
        devices.wait_until(lambda: len(read_metrics(out)) >= step, f"step {step}")

    code, out = devices.start("a", "--grace-seconds=3"), tmp_path / "run"
    for name in "bcd":
        devices.join(name, code, "--grace-seconds=3")
    devices.wait_until(lambda: all("registered as" in devices.log(n) for n in "abcd"), "nodes")
    assert devices.status("c")["uses_certs"]
    assert (doctor := devices.run("d", "doctor")).returncode == 0, doctor.stdout
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={out}", "--seq-len=16"
    often = "--checkpoint-seconds=0.01", "--replica-seconds=0.01"
    run = devices.spawn("d", "train", "--cluster", "--stages=3", *files, *JOB, *often, log="train")
    wait_for_step(10)

    for name in "abcd":
        devices.power_off(name)
    lan.renumber(1)
    for name in "abcd":
        devices.join(name)
    wait_for_step(len(read_metrics(out)) + 30)

    devices.power_off("a")
    reached = len(read_metrics(out))
    shutil.rmtree(tmp_path / "a")
    assert reached < 120
    taken = devices.run("b", "start")
    assert "takes the cluster over" in taken.stderr and "Join code: " in taken.stdout
    assert run.wait(200) == 0, devices.log("train")
    origins = devices.log("train").split("going on from ")[1:]
    assert all(origin.startswith("the checkpoint of step") for origin in origins) and origins
    assert_same_weights(load(out / "model"), load(undisturbed_run(*JOB) / "model"), tolerance=1e-6)
    assert [line["step"] for line in read_metrics(out)] == list(range(1, 121))
    assert read_summary(out)["recoveries"] >= 2
    answer = devices.run("c", "generate", "--cluster", f"--model={out}", "--prompt=1 and 2")
    assert answer.returncode == 0 and answer.stdout.strip("\n"), answer.stderr


def test_two_clusters_stay_apart_and_a_revoked_device_stays_out(devices, tmp_path):
    first, second = devices.start("a"), devices.start("b")
    assert_refused(devices.run("c", "join", first[:-1] + "01"[first[-1] == "0"]), "is wrong")
    assert_refused(devices.run("c", "status"), "no scheduler answers")
    devices.join("c", first)
    devices.join("d", second)
    devices.wait_until(lambda: all("registered as" in devices.log(n) for n in "abcd"), "nodes")
    for device, names in (("c", "ac"), ("d", "bd")):
        assert [node["name"] for node in devices.status(device)["nodes"]] == list(names)
        assert list(members(devices, device)) == list(names)
    elsewhere = f"--scheduler={members(devices, 'd')['b']['address']}"
    assert_refused(devices.run("c", "status", elsewhere), "does not accept")

    shutil.copytree(tmp_path / "c", tmp_path / "kept")
    assert_refused(devices.run("c", "revoke", "a"), "runs the scheduler")
    assert devices.run("a", "revoke", "c").returncode == 0
    assert devices.agents["c"].wait(60) == 2 and "was revoked" in devices.log("c")
    assert [node["name"] for node in devices.status("a")["nodes"]] == ["a"]
    assert_refused(devices.run("c", "status", f"--state={tmp_path / 'kept'}"), "accept this device")
    assert_refused(devices.run("c", "join", first, f"--state={tmp_path / 'new'}"), "was ended")
    devices.join("c", devices.run("a", "invite").stdout.split()[-1])
    devices.wait_until(lambda: list(members(devices, "a")) == ["a", "c"], "a new pairing")


@pytest.mark.skipif(not shutil.which("faketime"), reason="faketime is not installed")
def test_without_multicast_or_a_clock_and_when_the_first_device_comes_back(devices, lan):
    lan.block_multicast()
    devices.launchers["b"] = ["faketime", "--exclude-monotonic", "1970-01-01 00:10:00"]
    code = devices.start("a")
    devices.join("b", code, f"--scheduler={lan.addresses['a']}")
    devices.wait_until(lambda: "registered as" in devices.log("b"), "its node")
    doctor = devices.run("b", "doctor")
    assert doctor.returncode == 0 and "clock says 1970" in doctor.stdout, doctor.stdout

    lan.plug("a", is_in=False)
    assert "takes the cluster over" in devices.run("b", "start").stderr
    lan.plug("a", is_in=True)
    devices.wait_until(lambda: "this is a; b runs the scheduler" in devices.log("a"), "it to yield")
    devices.wait_for_nodes("a", 2)
    assert members(devices, "a")["b"]["runs_scheduler"]
    devices.agents["a"].terminate()
    assert devices.agents["a"].wait(60) == 0
    assert "Traceback" not in devices.log("a") + devices.log("b")


def test_devices_on_one_machine_find_each_other_on_loopback(tmp_path):
    with Devices(tmp_path) as devices:
        for command in (["members"], ["invite"], ["revoke", "x"], ["join"], ["install", "--print"]):
            assert_refused(devices.run("b", *command), "is in no cluster")
        assert_refused(devices.run("b", "join", "12"), "not a join code")
        devices.join("b", devices.start("a"))
        devices.wait_for_nodes("b", 2)
        assert_refused(devices.run("b", "join"), "running already", status=1)
        assert "runs only a node" in devices.run("b", "start").stderr
        assert devices.run("b", "health").stdout == "SERVING\n"
