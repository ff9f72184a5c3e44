"""k8s/, as a real API server takes it."""

import json

import pytest

from support.control_plane import ControlPlane
from support.daemons import ROOT, Daemons, needs, output

pytestmark = needs("kubectl", "kube-apiserver", "etcd")
OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("api")) as daemons:
        plane = ControlPlane(daemons)
        plane.kubectl("apply", f"--filename={ROOT / 'k8s/base/namespace.yaml'}")
        yield plane


def accepted(api, folder):
    """A warning, such as that of the namespace's pod security, fails it."""
    options = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"
    items = json.loads(api.kubectl("apply", *options, f"--kustomize={ROOT / folder}"))["items"]
    return {(item["kind"], item["metadata"]["name"]): item["spec"] for item in items}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_is_accepted_and_its_parts_fit(api, overlay):
    specs = accepted(api, f"k8s/overlays/{overlay}")
    scheduler = specs["StatefulSet", "scheduler"]["template"]
    node = specs["DaemonSet", "node"]["template"]
    assert specs["Service", "scheduler"]["selector"] == scheduler["metadata"]["labels"]
    let_in = specs["NetworkPolicy", "members-only"]["ingress"][0]
    for pod in (scheduler, node):
        (container,) = pod["spec"]["containers"]
        settings = {each["name"]: each.get("value") for each in container["env"]}
        port = int(settings["HECOPIPE_LISTEN"].split(":")[1])
        opened = {p["protocol"] for p in let_in["ports"] if p["port"] == port}
        assert opened == {"TCP", "UDP"}
        members = let_in["from"][0]["podSelector"]["matchLabels"]
        assert members.items() <= pod["metadata"]["labels"].items()
        assert settings["HECOPIPE_CERTS"] == "/certs"
        assert container["image"].startswith("hecopipe:")
        assert container["securityContext"]["readOnlyRootFilesystem"]
        health = int(settings["HECOPIPE_HEALTH_LISTEN"].split(":")[1])
        assert container["readinessProbe"]["grpc"] == {"port": health, "service": ""}
        for probe in ("startupProbe", "livenessProbe"):
            assert container[probe]["grpc"] == {"port": health, "service": "liveness"}
    assert (node["spec"].get("runtimeClassName") == "nvidia") == (overlay != "cpu")


def test_the_example_job_is_accepted(api):
    pod = accepted(api, "k8s/train")["Job", "train"]["template"]
    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "hecopipe"
    output("sh", "-n", input=pod["spec"]["containers"][0]["command"][-1])


def test_the_api_is_accepted_and_has_a_key(api):
    (container,) = accepted(api, "k8s/serve")["Deployment", "serve"]["template"]["spec"][
        "containers"
    ]
    assert {"HECOPIPE_API_KEY", "HECOPIPE_CERTS"} <= {each["name"] for each in container["env"]}


def test_the_server_does_refuse_a_mistake(api):
    rendered = output("kubectl", "kustomize", ROOT / "k8s/overlays/cpu")
    wrong = rendered.replace("containerPort: 7471", "containerPort: 74710")
    assert "74710" in api.tries("apply", "--dry-run=server", "--filename=-", input=wrong).stderr
