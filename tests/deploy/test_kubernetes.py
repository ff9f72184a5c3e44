"""The CPU overlay and the example job on a real kubelet, as the Kubernetes guide uses them."""

import json
import time
from contextlib import contextmanager

import pytest

from hecopipe.bench.runs import read_summary
from hecopipe.rpc.certs import write_certs
from support.cluster import wait_until
from support.daemons import ROOT, Daemons, output
from support.kubelet import start_node_cluster
from support.models import load

STEPS = 600
SETTINGS = f"""
model = "model"
data = "notes.txt"
seq_len = 16
steps = {STEPS}
stages = 2
checkpoint_seconds = 2
"""
OUTAGE_S = 42  # liveness allows 30 s, and the scheduler 45


@pytest.fixture
def k8s(kit, image, tmp_path):
    with Daemons(tmp_path) as daemons:
        plane = start_node_cluster(daemons, kit, image)
        yield plane
        print(plane.tries("get", "pods,events").stdout)


def status(k8s):
    return json.loads(k8s.kubectl("exec", "files-0", "--", "hecopipe", "status", "--json"))


def add_second_node(k8s):
    """There is one device, so a copy of the DaemonSet stands in for another."""
    second = k8s.get("daemonset", "node")
    second["metadata"] = {"name": "second"}
    pod = second["spec"]["template"]
    pod["metadata"]["labels"]["copy"] = second["spec"]["selector"]["matchLabels"]["copy"] = "yes"
    container = pod["spec"]["containers"][0]
    container["args"] += ["--name=second", "--threads=1"]
    container["resources"] = {}
    k8s.apply(second)


@contextmanager
def cut_off(pod):
    """Only from other pods: the kubelet is on the device itself."""
    rules = [("FORWARD", end, pod["status"]["podIP"], "-j", "DROP") for end in ("-s", "-d")]
    for rule in rules:
        output("iptables", "--wait", "-I", *rule)
    yield
    for rule in rules:
        output("iptables", "--wait", "-D", *rule)


def test_the_cpu_overlay_trains_through_a_radio_outage_and_a_lost_scheduler(k8s, home):
    write_certs(home / "certs")
    k8s.kubectl("apply", f"--kustomize={ROOT / 'k8s/overlays/cpu'}")
    k8s.kubectl("create", "secret", "generic", "hecopipe-certs", f"--from-file={home / 'certs'}")
    assert not k8s.get("pods", "--selector=app.kubernetes.io/component=node")["items"]
    k8s.kubectl("label", "node", "device", "hecopipe/node=true")
    add_second_node(k8s)
    k8s.kubectl("apply", f"--kustomize={ROOT / 'k8s/train'}")
    for each in ("sts/scheduler", "ds/node", "ds/second", "deploy/dashboard", "sts/files"):
        k8s.kubectl("rollout", "status", "--timeout=300s", each)

    (home / "train.toml").write_text(SETTINGS)
    for name in ("model", "notes.txt", "train.toml"):
        k8s.kubectl("cp", home / name, "files-0:/work/")
    wait_until(lambda: any(job["step"] for job in status(k8s)["jobs"]), "a step")

    (pod,) = k8s.get("pods", "--selector=copy=yes")["items"]
    with cut_off(pod):
        time.sleep(OUTAGE_S)
        (state,) = k8s.get("pod", pod["metadata"]["name"])["status"]["containerStatuses"]
        assert not state["ready"]

    before = k8s.get("pvc", "state-scheduler-0")["spec"]["volumeName"]
    wait_until(lambda: status(k8s)["jobs"][0]["exposure"]["mirror_step"], "a mirrored checkpoint")
    assert status(k8s)["jobs"][0]["step"] < STEPS
    k8s.kubectl("delete", "pvc/state-scheduler-0", "pod/scheduler-0")

    k8s.kubectl("wait", "--for=condition=complete", "--timeout=300s", "job/train")
    k8s.kubectl("cp", "files-0:/work/run", home / "run")
    summary = read_summary(home / "run")
    assert summary["eval_loss"] < summary["eval_loss_before"]
    assert {stage["node"] for stage in summary["stages"]} == {"device", "second"}
    assert {link["carrier"] for link in summary["links"]} == {"udp"}
    assert k8s.get("pvc", "state-scheduler-0")["spec"]["volumeName"] != before
    assert "has taken the job over" in k8s.kubectl("logs", "job/train")
    assert load(home / "run/model")
    pods = k8s.get("pods")["items"]
    assert {each["status"]["containerStatuses"][0]["restartCount"] for each in pods} == {0}
