"""Real services as processes, and the command line as a user runs it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hecopipe.bench.faults.rig import Rig
from hecopipe.bench.runs import read_metrics
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.rpc.address import Address
from support.warm_command import WarmCommand

COMMAND = [sys.executable, "-m", "hecopipe.cli"]
# Most tests do not hang on how exactly a node knows its speed.
BRIEF_TIMING = (
    "from hecopipe.model import cost\ncost._BLOCK_WINDOW_S = cost._OTHER_WINDOW_S = 0.01\n"
)


def hecopipe(*arguments, environment=None, text=True):
    """With an `environment`, even an empty one, it is a new interpreter."""
    if environment is None:
        run = start_hecopipe(*arguments)
        printed = run.communicate(timeout=280)
        return subprocess.CompletedProcess(arguments, run.returncode, *printed)
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=text,
        env=os.environ | environment,
        timeout=280,
    )


def start_hecopipe(*arguments):
    return WarmCommand(list(map(str, arguments)))


def assert_refused(result, *words, status=2):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    message = result.stderr.strip().splitlines()[-1]
    assert message.startswith("error: ")
    for word in words:
        assert word in message
    assert result.stdout == ""


def wait_until(condition, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_serving(address, service=""):
    with grpc.insecure_channel(str(address)) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return response.status == response.SERVING


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster(Rig):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.addresses["scheduler"] = Address("127.0.0.1", free_port())  # nodes may start first

    def start_node(self, name, *options, patch="", is_timed=False):
        return super().start_node(name, *options, patch=f"{BRIEF_TIMING * (not is_timed)}{patch}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def job(self):
        return self.status().jobs[-1]

    def wait_for_nodes(self, count):
        def idle():
            return [node for node in self.status().nodes if node.state == "idle"]

        wait_until(lambda: len(idle()) >= count, f"{count} idle nodes")

    def train_arguments(self, model, data, out, *options):
        files = f"--model={model}", f"--data={data}", f"--out={out}"
        if not any(each.startswith(("--workers", "--config")) for each in map(str, options)):
            files += ("--pipeline",)  # one device would be faster for a tiny model
        return ["train", f"--scheduler={self.scheduler}", *files, "--seq-len=16", *options]

    def train(self, model, data, out, *options):
        return hecopipe(*self.train_arguments(model, data, out, *options))

    @contextmanager
    def running(self, model, data, out, *options):
        """The job is stopped and deleted afterwards, if it has not ended."""
        run = start_hecopipe(*self.train_arguments(model, data, out, *options))
        try:
            yield run
        finally:
            run.kill()
            run.communicate()
            with closing(SchedulerClient(self.addresses["scheduler"])) as client:
                for job in client.status().jobs:
                    client.stop(job.id)
                    client.delete(job.id)

    @contextmanager
    def frozen(self, *names):
        try:
            for name in names:
                self.services[name].send_signal(signal.SIGSTOP)
            yield
        finally:
            for name in names:
                self.services[name].send_signal(signal.SIGCONT)


def next_steps(out, count):
    done = len(read_metrics(out))
    wait_until(lambda: len(read_metrics(out)) >= done + count, f"{count} more steps")
    return read_metrics(out)[done : done + count]


def finish(run):
    """What it printed on standard error."""
    errors = run.communicate(timeout=200)[1]
    assert run.returncode == 0, errors
    return errors
