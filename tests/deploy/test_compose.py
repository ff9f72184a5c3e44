"""compose/, as docs/deployment/docker.md and docs/deployment/jetson.md use it."""

import json
import os
import signal
import subprocess
import urllib.request

import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import assert_refused, finish, hecopipe, next_steps, wait_until
from support.daemons import ROOT, output
from support.models import assert_same_weights, load

TRAIN = "run", "--rm", "-T", "train", "--model=model", "--data=notes.txt", "--seq-len=16"
LOSSLESS = "--stages=4", "--steps=70", "--codec=fp32", "--checkpoint-seconds=1"


class Project:
    def __init__(self, home, *files, **variables):
        paths = [f"--file={ROOT / 'compose' / name}.yaml" for name in files]
        self._command = "docker-compose", f"--env-file={os.devnull}", *paths
        given = os.environ | {"PWD": str(home), "DOCKER_BUILDKIT": "0", **variables}
        self._options = {"env": given, "cwd": home}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self("logs", "--tail=40"))
        self("--profile=*", "down", "--volumes", "--timeout=1")

    def __call__(self, *arguments):
        return output(*self._command, *arguments, **self._options)

    def start(self, *arguments):
        options = self._options | {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self._command, *arguments], text=True, **options)

    def health(self):
        lines = self("ps", "--format=json").splitlines()
        return {each["Service"]: each["Health"] for each in map(json.loads, lines)}


def dashboard():
    with urllib.request.urlopen("http://127.0.0.1:7480/state.json") as response:
        return json.load(response)


@pytest.fixture
def stack(image, build_settings, home):
    with Project(home, "compose", **build_settings) as project:
        yield project


def test_up_train_lose_a_stage_and_get_the_model(stack, engine, home):
    stack("up", "--build", "--wait")
    names = "scheduler", "dashboard", *(f"stage-{index}" for index in range(4))
    assert stack.health() == dict.fromkeys(names, "healthy")
    assert_refused(hecopipe("status"), "--certs")
    stack(*TRAIN, *LOSSLESS, "--out=calm")

    run = stack.start(*TRAIN, *LOSSLESS, "--out=rough")
    next_steps(home / "rough", 20)
    wait_until(lambda: {link["carrier"] for link in dashboard()["links"]} == {"udp"}, "UDP")
    # From outside, as the kernel would: Docker restarts nothing that it was told to kill.
    stage = engine.containers.get("hecopipe-stage-1-1")
    os.kill(stage.attrs["State"]["Pid"], signal.SIGKILL)
    assert "node stage-1 has" in finish(run)

    assert read_summary(home / "rough")["recoveries"] >= 1
    assert [line["step"] for line in read_metrics(home / "rough")] == list(range(1, 71))
    assert_same_weights(load(home / "rough/model"), load(home / "calm/model"))
    assert (home / "rough/model").stat().st_uid == 1000
    wait_until(lambda: set(stack.health().values()) == {"healthy"}, "the stage to be back")
    assert engine.containers.get(stage.id).attrs["RestartCount"] == 1


def test_a_job_outlives_down_and_up(stack, home):
    stack("up", "--wait")
    stack(*TRAIN, "--steps=120", "--out=run", "--detach")
    step = wait_until(lambda: (dashboard()["job"] or {}).get("step"), "a step")
    stack("stop")
    ended = map(json.loads, stack("ps", "--all", "--format=json").splitlines())
    assert {each["ExitCode"] for each in ended} == {0}
    stack("down")
    stack("up", "--wait")
    assert step < 120
    stack("run", "--rm", "-T", "train", "--resume", "--out=run")
    assert read_summary(home / "run")["steps_redone"] == 0


def test_the_profile_adds_workers(stack, home):
    stack("--profile=workers", "up", "--wait", *(f"worker-{index}" for index in range(4)))
    stack(*TRAIN, "--workers=4", "--steps=10", "--out=run")
    assert len(read_summary(home / "run")["workers"]) == 4


def test_a_device_joins_a_scheduler_elsewhere(image, build_settings, home):
    device = {"SCHEDULER": "192.0.2.1:7470", "CERTS": str(home / "certs"), "NODE_NAME": "jetson-1"}
    with (
        Project(home, "compose", "lan") as pc,
        Project(home, "node", **device, **build_settings) as jetson,
    ):
        pc("up", "--wait")
        pc("cp", "scheduler:/certs", "certs")
        output("chown", "--recursive", "1000:1000", home / "certs")  # as `scp` leaves them
        jetson("up", "--wait")
        pc(*TRAIN, "--steps=5", "--carrier=udp", "--out=run")
    assert read_summary(home / "run")["stages"][0]["node"] == "jetson-1"


def test_two_paired_devices_train_together(image, build_settings, home):
    given = {"WORK": str(home), **build_settings}
    with Project(home, "device", COMMAND="start", COMPOSE_PROJECT_NAME="first", **given) as first:
        first("up", "--wait")
        code = first("logs").split("Join code: ")[1].split()[0]
        given |= {"COMMAND": f"join {code}", "COMPOSE_PROJECT_NAME": "second"}
        with Project(home, "device", **given) as second:
            second("up", "--wait")
            for project in (first, second):
                project("restart")
            train = "hecopipe", *TRAIN[3:], "--cluster", "--stages=2", "--steps=5", "--out=run"
            second("up", "--wait")
            second("exec", "-T", "device", *train)
    assert len(read_summary(home / "run")["stages"]) == 2
