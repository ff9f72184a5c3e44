"""A cluster with TLS, as probes, Prometheus and a log collector see it."""

import json
import re
import signal
import subprocess
import urllib.request

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hecopipe.rpc.certs import write_certs
from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc
from support.cluster import (
    Cluster,
    assert_refused,
    free_port,
    hecopipe,
    is_serving,
    next_steps,
    start_hecopipe,
    wait_until,
)
from support.daemons import ROOT, needs


@pytest.fixture(scope="module")
def watched(tmp_path_factory, tiny_gpt2, text_file):
    """It trains for as long as the tests run."""
    with Cluster(tmp_path_factory.mktemp("watched")) as cluster:
        write_certs(cluster.folder / "certs")
        certs = cluster.certs = f"--certs={cluster.folder / 'certs'}"
        ports = cluster.ports = {
            k: f"127.0.0.1:{free_port()}" for k in ("scheduler", "a", "metrics")
        }
        options = f"--health-listen={ports['scheduler']}", f"--metrics-listen={ports['metrics']}"
        cluster.start_scheduler(certs, *options, "--log-format=json")
        cluster.start_node("a", certs, f"--health-listen={ports['a']}")
        cluster.start_node("b é", certs)
        out, job = cluster.folder / "out", ["--workers=2", "--steps=1000000"]
        run = start_hecopipe(*cluster.train_arguments(tiny_gpt2, text_file, out, certs, *job))
        next_steps(out, 10)
        yield cluster
        run.kill()
        run.communicate()


def scrape(cluster):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{cluster.ports['metrics']}/metrics") as response:
        return response.read().decode()


def test_the_health_port_answers_health_in_plaintext_and_nothing_else(watched):
    for name in ("scheduler", "a"):
        assert is_serving(watched.ports[name])
        assert is_serving(watched.ports[name], "liveness")
    with grpc.insecure_channel(watched.ports["scheduler"]) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            scheduler_pb2_grpc.SchedulerStub(channel).GetStatus(scheduler_pb2.GetStatusRequest())
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_the_probe_command(watched):
    beside = {"HECOPIPE_CERTS": str(watched.folder / "certs")}
    for result in (
        hecopipe("health", watched.scheduler, watched.certs),
        hecopipe("health", environment=beside | {"HECOPIPE_LISTEN": watched.scheduler}),
        hecopipe("health", environment=beside | {"HECOPIPE_HEALTH_LISTEN": watched.ports["a"]}),
    ):
        assert (result.returncode, result.stdout) == (0, "SERVING\n"), result.stderr
    assert_refused(hecopipe("health", watched.scheduler), "--certs", status=1)


def test_a_node_without_its_scheduler_is_alive_and_not_ready(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_node("a")
        address = cluster.addresses["a"]
        assert hecopipe("health", address, "--liveness").returncode == 0
        assert hecopipe("health", address).returncode == 1
        watcher = start_hecopipe("health", address, "--watch")
        assert watcher.stdout.readline() == "NOT_SERVING\n"
        cluster.start_scheduler()
        assert watcher.stdout.readline() == "SERVING\n"
    watcher.communicate(timeout=30)
    assert watcher.returncode == 1


def test_metrics_follow_the_job_and_are_all_documented(watched):
    def samples():
        families = text_string_to_metric_families(scrape(watched))
        return [sample for family in families for sample in family.samples]

    def values(name, **labels):
        found = (s for s in samples() if s.name == f"hecopipe_{name}")
        return [s.value for s in found if labels.items() <= s.labels.items()]

    wait_until(lambda: values("link_delivered_bytes_total", sender="b é"), "a heartbeat")
    assert values("node_state", state="busy") == [1, 1]
    assert values("job_state", state="training") == [1]
    assert 0 < values("job_loss")[0] < 6
    assert values("job_value_width", tensors="gradients")[0] > 0
    (tokens,) = values("job_tokens_total")
    wait_until(lambda: values("job_tokens_total")[0] > tokens, "more tokens")
    names = {sample.name.removeprefix("hecopipe_") for sample in samples()}
    manual = (ROOT / "docs/deployment/monitoring.md").read_text()
    names.add("job_end_timestamp_seconds")  # only of a job that has ended
    assert names == set(re.findall(r"`((?:node|link|job)_(?!id)\w+)`", manual))
    assert set(re.findall(r"hecopipe_(\w+)", (ROOT / "monitoring/alerts.yml").read_text())) <= names


@needs("promtool")
def test_promtool_accepts_the_metrics_and_rules(watched):
    rules = ROOT / "monitoring"
    subprocess.run(["promtool", "check", "metrics"], input=scrape(watched), text=True, check=True)
    subprocess.run(["promtool", "check", "rules", rules / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", rules / "alerts.test.yml"], check=True)


@needs("grpcurl")
@pytest.mark.parametrize(("name", "service"), [("scheduler", "Scheduler"), ("a", "Stage")])
def test_grpcurl_lists_describes_and_checks(watched, name, service):
    def grpcurl(*words):
        certs = watched.folder / "certs"
        files = f"-cacert={certs}/ca.crt", f"-cert={certs}/tls.crt", f"-key={certs}/tls.key"
        command = ["grpcurl", *files, "-authority=hecopipe", str(watched.addresses[name]), *words]
        return subprocess.check_output(command, text=True)

    assert f"hecopipe.v1.{service}" in grpcurl("list").split()
    assert "rpc " in grpcurl("describe", f"hecopipe.v1.{service}")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_structured_logs(watched):
    lines = list(map(json.loads, (watched.folder / "scheduler.log").read_text().splitlines()))
    training = next(line for line in lines if line["message"].endswith(": training"))
    assert (training["level"], len(training["job"])) == ("info", 8)


def test_status_keeps_watching(watched):
    watcher = start_hecopipe("status", f"--scheduler={watched.scheduler}", watched.certs, "--watch")
    steps = set()
    while len(steps) < 2:
        line = watcher.stdout.readline()
        assert line
        steps.update(re.findall(r"(\d+)/1000000", line))
    watcher.send_signal(signal.SIGINT)
    assert watcher.communicate(timeout=30)[1] == ""
    assert watcher.returncode == 0
