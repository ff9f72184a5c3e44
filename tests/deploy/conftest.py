"""A Docker engine and the image, inside the fence that scripts/test-deploy sets up."""

import os
import sys
from pathlib import Path

import docker
import pytest

from support.cluster import wait_until
from support.daemons import ROOT, Daemons, call, output
from support.models import write_model


@pytest.fixture(scope="session")
def kit():
    if "FENCE_KIT" not in os.environ:
        pytest.exit("these start daemons, and so run only by scripts/test-deploy", 2)
    return Path(os.environ["FENCE_KIT"])


@pytest.fixture(scope="session")
def engine(kit, tmp_path_factory):
    """Its layers are kept for the next run."""
    with Daemons(tmp_path_factory.mktemp("docker")) as daemons:
        daemons.start("dockerd", f"--data-root={kit / 'docker'}", "--oom-score-adjust=0")
        wait_until(lambda: call("docker", "info").returncode == 0, "dockerd")
        client = docker.from_env()
        for container in client.containers.list(all=True):
            container.remove(force=True)
        client.volumes.prune()
        client.networks.prune()
        yield client
        client.close()


@pytest.fixture(scope="session")
def build_settings(kit, engine, tmp_path_factory):
    """There is no registry and no index, but a Debian from debootstrap, and a wheelhouse."""
    if not engine.images.list("test-base"):
        output("docker", "import", "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin",
               kit / "base/image.tar", "test-base")  # fmt: skip
    with Daemons(tmp_path_factory.mktemp("wheels")) as daemons:
        daemons.start(sys.executable, "-m", "http.server", "--directory", kit / "wheels", 8000)
        wheelhouse = "--no-index --find-links=http://192.0.2.1:8000 --trusted-host=192.0.2.1"
        yield {"BASE_IMAGE": "test-base", "PIP_OPTIONS": wheelhouse}


@pytest.fixture(scope="session")
def build(build_settings):
    def run(tag, context=ROOT, **changes):
        arguments = [f"--build-arg={k}={v}" for k, v in (build_settings | changes).items()]
        classic = os.environ | {"DOCKER_BUILDKIT": "0"}  # BuildKit needs cgroups
        return output("docker", "build", f"--tag={tag}", *arguments, context, env=classic)

    return run


@pytest.fixture(scope="session")
def image(build):
    build("hecopipe:cpu")
    return "hecopipe:cpu"


@pytest.fixture
def home(tmp_path, text_file):
    """A user's folder, with a model and data."""
    folder = tmp_path / "home"
    write_model(folder / "model", "gpt2")
    (folder / "notes.txt").write_text(text_file.read_text())
    output("chown", "--recursive", "1000:1000", folder)
    return folder
