"""`hecopipe train --containers`."""

import shutil

import pytest

from hecopipe.bench.runs import read_summary
from hecopipe.client.containers import LABEL
from support.cluster import assert_refused, finish, hecopipe, next_steps, start_hecopipe, wait_until
from support.models import assert_same_weights, load


@pytest.fixture
def train(home, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(home / "cache"))
    monkeypatch.chdir(home)
    options = "--seq-len=16", "--stages=2", "--steps=200", "--codec=fp32", "--checkpoint-seconds=1"
    return "train", "--model=model", "--data=notes.txt", *options


def running(engine):
    found = engine.containers.list(filters={"label": LABEL}, ignore_removed=True)
    return {each.name.split("-", 2)[2]: each for each in found}


def test_kills_and_a_disconnection_change_no_weight(engine, image, home, train):
    run = start_hecopipe(*train, "--out=rough", f"--containers={image}")
    next_steps(home / "rough", 20)
    assert running(engine).keys() == {"scheduler", "stage-0", "stage-1"}
    (network,) = engine.networks.list(filters={"label": LABEL})
    network.disconnect(running(engine)["stage-1"])
    assert any("stage-1 is silent" in line for line in run.stderr)
    network.connect(running(engine)["stage-1"])
    for name in ("stage-0", "scheduler"):
        next_steps(home / "rough", 20)
        running(engine)[name].kill()
    finish(run)
    assert read_summary(home / "rough")["recoveries"] >= 2
    assert not engine.containers.list(all=True, filters={"label": LABEL})
    assert not engine.networks.list(filters={"label": LABEL})

    assert hecopipe(*train, "--out=calm").returncode == 0
    assert_same_weights(load(home / "rough/model"), load(home / "calm/model"))


def test_containers_end_with_a_client_that_is_killed(engine, image, home, train):
    run = start_hecopipe(*train, "--out=run", f"--containers={image}")
    next_steps(home / "run", 5)
    run.kill()
    run.communicate()
    wait_until(lambda: not running(engine), "the containers to end", 30)
    result = hecopipe("train", "--resume", "--out=run")
    assert result.returncode == 0, result.stderr
    assert not engine.containers.list(all=True, filters={"label": LABEL})


def test_a_model_by_name_comes_from_the_users_cache(image, home, train, monkeypatch):
    repository = home / "cache/hub/models--someone--tiny"
    shutil.copytree(home / "model", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = "--model=someone/tiny", "--steps=1", "--stages=1", f"--containers={image}"
    result = hecopipe(*train, "--out=run", *options)
    assert result.returncode == 0, result.stderr


def test_an_image_that_is_not_there_is_named(engine, train):
    assert_refused(hecopipe(*train, "--out=run", "--containers=no-such"), "no image no-such")
