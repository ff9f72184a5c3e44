"""The Dockerfile."""

import shutil

from support.cluster import wait_until
from support.daemons import ROOT, output

VERSIONS = "import torch, numpy, os; print(numpy.__version__, os.stat(torch.__file__).st_mtime)"


def python(engine, image, code):
    return engine.containers.run(image, ["-c", code], entrypoint="python3", remove=True)


def test_a_change_of_source_installs_no_dependency_again(image, build, tmp_path):
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".venv*", ".git"))
    with (tmp_path / "clone/services/hecopipe/seeds.py").open("a") as source:
        source.write(f"# {tmp_path}\n")
    log = build("test-changed", tmp_path / "clone")
    output("docker", "rmi", "test-changed")
    assert "Successfully installed hecopipe" in log
    assert "transformers" not in log


def test_the_torch_and_numpy_of_a_base_are_kept(engine, build, tmp_path):
    """As a JetPack image has them, with an index that has gone."""
    (tmp_path / "Dockerfile").write_text(
        "FROM test-base\nARG PIP_OPTIONS\n"
        "RUN pip install --break-system-packages --no-cache-dir $PIP_OPTIONS torch 'numpy<2'\n"
        "ENV PIP_INDEX_URL=http://127.0.0.1:9/gone\n"
    )
    build("test-board", tmp_path)
    build("test-on-board", BASE_IMAGE="test-board")
    assert python(engine, "test-on-board", VERSIONS) == python(engine, "test-board", VERSIONS)
    assert not python(engine, "test-on-board", "import hecopipe.training.stage, matplotlib")


def test_it_is_not_root_and_ends_cleanly_on_sigterm(engine, image):
    assert python(engine, image, "import os; print(os.getuid())") == b"10001\n"
    for service in ("scheduler", "node", "dashboard"):
        options = {"read_only": True, "tmpfs": {"/state": "uid=10001"}, "detach": True}
        container = engine.containers.run(image, service, **options)
        wait_until(lambda c=container: b"listening on" in c.logs(), service)
        container.stop(timeout=60)
        assert container.wait()["StatusCode"] == 0, container.logs()
        container.remove()
