"""compose/, as Compose reads it."""

import json
import os

import pytest

from support.daemons import ROOT, call, needs, output

pytestmark = needs("docker-compose")
STAGES = {f"stage-{index}" for index in range(4)}


def command(*files, profiles=()):
    options = [f"--file={ROOT / 'compose' / name}.yaml" for name in files]
    options += [f"--profile={name}" for name in profiles]
    return "docker-compose", f"--env-file={os.devnull}", *options, "config", "--format=json"


def services(*files, profiles=(), **variables):
    given = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], **variables}
    return json.loads(output(*command(*files, profiles=profiles), env=given))["services"]


def test_up_gives_a_scheduler_four_stages_and_the_dashboard():
    assert services("compose").keys() == {"certs", "scheduler", "dashboard", *STAGES}


@pytest.mark.parametrize("files", [("compose",), ("compose", "gpu")])
def test_every_service_is_locked_down_and_keeps_to_loopback(files):
    for name, service in services(*files, profiles=["*"]).items():
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        if name not in ("certs", "train"):
            assert service["restart"] == "unless-stopped"
            assert service["healthcheck"]["test"]
        if name != "prometheus":
            assert service["environment"]["HECOPIPE_CERTS"] == "/certs"
        is_on_gpu = "gpu" in files and name.startswith(("stage", "worker"))
        assert (service.get("runtime") == "nvidia") == is_on_gpu


def test_for_other_devices_both_protocols_are_published():
    found = services("compose", "lan")
    assert not found.keys() & STAGES
    assert [port["protocol"] for port in found["scheduler"]["ports"]] == ["tcp", "udp"]
    assert [port["host_ip"] for port in found["dashboard"]["ports"]] == ["127.0.0.1"]


def test_a_node_needs_its_scheduler():
    node = services("node", SCHEDULER="192.0.2.7:7470", RUNTIME="nvidia")["node"]
    assert (node["network_mode"], node["runtime"]) == ("host", "nvidia")
    assert "set SCHEDULER" in call(*command("node"), env={"PATH": os.environ["PATH"]}).stderr


def test_a_paired_device_is_on_the_hosts_network_and_has_no_shared_certificates():
    assert services("device")["device"]["command"] == ["join"]
    device = services("device", COMMAND="join K7Q-4M2-XP9")["device"]
    assert (device["command"], device["network_mode"]) == (["join", "K7Q-4M2-XP9"], "host")
    assert device["read_only"] and not device["environment"]["HECOPIPE_CERTS"]


@needs("promtool")
def test_prometheus_takes_its_settings():
    assert "rules found" in output(
        "promtool", "check", "config", ROOT / "monitoring/prometheus.yml"
    )
