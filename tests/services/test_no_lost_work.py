"""A scheduler whose state is an old copy, and threads that die."""

import re
import shutil
import signal
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import (
    Cluster,
    finish,
    free_port,
    hecopipe,
    is_serving,
    next_steps,
    start_hecopipe,
    wait_until,
)
from support.models import assert_same_weights, load
from support.outcomes import LOSSLESS

JOB = *LOSSLESS, "--steps=120"
NO_COPIES = "--checkpoint-seconds=0.01", "--replica-seconds=0"
KILL_COMPUTE_THREAD = """
import os, threading, time
from hecopipe.core.threads import ComputeThread

def die_on_request(self, *arguments, begin=ComputeThread.__init__):
    begin(self, *arguments)
    def wait():
        while not os.path.exists({!r}):
            time.sleep(0.05)
        self.post(lambda: 1 / 0)
    threading.Thread(target=wait, daemon=True).start()

ComputeThread.__init__ = die_on_request
"""


def test_a_scheduler_that_is_restored_from_a_copy_goes_on_from_the_nodes_checkpoints(
    trapped, undisturbed_run, tiny_gpt2, text_file, tmp_path
):
    state, copy, out = trapped.folder / "scheduler", tmp_path / "copy", tmp_path / "run"
    with trapped.running(tiny_gpt2, text_file, out, *JOB, *NO_COPIES, "--stages=2") as run:
        with trapped.slowed():
            next_steps(out, 5)
            with trapped.frozen("scheduler"):
                shutil.copytree(state, copy, ignore=shutil.ignore_patterns("scratch-*"))
            copied_at = len(read_metrics(out))
            reached = next_steps(out, 50)[-1]["step"]
            run.kill()
            trapped.services["scheduler"].kill()
            before = read_metrics(out)
            shutil.rmtree(state)
            copy.rename(state)
            trapped.start("scheduler")
        errors = finish(start_hecopipe("train", "--resume", f"--out={out}"))
    origin = int(re.search(r"going on from the checkpoint of step (\d+)", errors)[1])
    assert copied_at + 20 < reached - 25 < origin
    expected = undisturbed_run(*JOB)
    assert_same_weights(load(out / "model"), load(expected / "model"), tolerance=1e-6)
    assert read_metrics(out)[:origin] == before[:origin]
    assert [line["step"] for line in read_metrics(out)] == list(range(1, 121))
    for name in ("steps", "tokens"):
        assert read_summary(out)[name] == read_summary(expected)[name]


def test_a_checkpoint_that_the_scheduler_does_not_know_stays_until_the_job_has_passed_it(
    trapped, tiny_gpt2, text_file, tmp_path
):
    with trapped.running(tiny_gpt2, text_file, tmp_path, "--steps=10000", *NO_COPIES):
        next_steps(tmp_path, 5)
        older, newer = (
            trapped.folder / f"a/checkpoints/{trapped.job().id}-step-{step:08d}-000000"
            for step in (1, 9999)
        )
        newer.mkdir(parents=True)
        older.mkdir()
        wait_until(lambda: not older.exists(), "the older one to go")
        assert newer.exists()
    wait_until(lambda: not newer.exists(), "the deleted job's to go")


@pytest.mark.parametrize("name", ["scheduler", "a"])
def test_a_compute_thread_that_dies_fails_the_health_checks_and_ends_its_service(tmp_path, name):
    patch = KILL_COMPUTE_THREAD.format(str(tmp_path / "die"))
    with Cluster(tmp_path) as cluster:
        cluster.start_scheduler(patch=patch * (name == "scheduler"))
        cluster.start_node("a", patch=patch * (name == "a"))
        wait_until(lambda: is_serving(cluster.addresses["a"]), "the node")
        with grpc.insecure_channel(str(cluster.addresses[name])) as channel:
            request = health_pb2.HealthCheckRequest(service="liveness")
            news = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=20)
            assert next(news).status == health_pb2.HealthCheckResponse.SERVING
            (tmp_path / "die").touch()
            assert next(news).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert not is_serving(cluster.addresses[name])
        assert cluster.services[name].wait(20) == 1
    assert "compute thread has died (ZeroDivisionError" in (tmp_path / f"{name}.log").read_text()


def test_the_count_of_tokens_does_not_fall_when_a_job_goes_back(tiny_gpt2, text_file, tmp_path):
    address, out = f"127.0.0.1:{free_port()}", tmp_path / "run"

    def tokens():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as response:
            lines = response.read().decode().splitlines()
        return [float(x.split()[-1]) for x in lines if x.startswith("hecopipe_job_tokens_total")]

    with Cluster(tmp_path) as cluster:
        cluster.start_scheduler(f"--metrics-listen={address}")
        cluster.start_node("a")
        with cluster.running(tiny_gpt2, text_file, out, "--steps=100000") as run:
            next_steps(out, 5)
            cluster.services["a"].send_signal(signal.SIGKILL)
            wait_until(lambda: "0 of 1" in cluster.job().detail, "it to wait")
            (before,) = tokens()
            hecopipe("stop", f"--scheduler={cluster.scheduler}")
            run.wait(60)
            assert hecopipe("train", "--resume", "--detach", f"--out={out}").returncode == 0
            assert cluster.job().step == 0
            assert tokens() == [before] != [0]
