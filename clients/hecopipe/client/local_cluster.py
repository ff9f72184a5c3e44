"""A cluster on this machine: the ordinary services, restarted if they die."""

from __future__ import annotations

import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.checkpoint.store import FOLDER
from hecopipe.client.relay import Relay
from hecopipe.client.run_folder import RunFolder
from hecopipe.client.service import Launch, Service, start_process
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.emulator.scenario import Scenario
from hecopipe.rpc.address import Address
from hecopipe.rpc.certs import read_certs, write_certs
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER, JobState, JobStatus

if TYPE_CHECKING:
    from hecopipe.client.containers import Container, Containers

# The relay opens two sockets for each pair of hosts, and a process may usually open 1,024.
_MAX_EMULATED_NODES = 16
_MAX_DEATHS = 3  # of one service, with no new step in between


@dataclass(frozen=True)
class Local:
    """Describe a local run's hardware, and the network that is emulated between its nodes."""

    device: str = "auto"
    threads: int | None = None
    scenario: Scenario | None = None
    image: str | None = None  # run each service in a Docker container instead of a process

    @property
    def carrier(self) -> str:
        """Return the default transport. On lossless loopback gRPC needs half of UDP's CPU time."""
        return "auto" if self.scenario else "grpc"


class LocalCluster:
    def __init__(
        self,
        local: Local,
        spec: TrainSpec,
        folder: RunFolder,
        model_dir: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._local, self._seed, self._folder, self._say = local, spec.seed, folder, say
        self._role = "worker" if spec.workers and not spec.has_pipelined_workers else "stage"
        self._nodes = [f"{self._role}-{index}" for index in range(spec.wanted_nodes or 1)]
        self._model_dirs = [model_dir] if model_dir else []
        self._certs = (folder.work / "certs").resolve()
        self._services: dict[str, Service | Container] = {}
        self._containers: Containers | None = None
        self._addresses: dict[str, Address] = {}
        self._starting = threading.Lock()
        self._deaths, self._furthest_step = Counter[str](), 0
        self._relay: Relay | None = None
        self._has_nodes = self._has_trained = self._stopping = False
        self.failure: HecopipeError | None = None
        self.on_exit: Callable[[], None] = lambda: None

    def start_scheduler(self) -> Address:
        if self._local.scenario:
            if len(self._nodes) > _MAX_EMULATED_NODES:
                raise InputError(f"--scenario emulates at most {_MAX_EMULATED_NODES} {self._role}s")
            self._relay = Relay(self._local.scenario, self._seed, [SCHEDULER, *self._nodes])
        write_certs(self._certs)  # loopback is open to the machine's other users
        self._folder.state.mkdir(mode=0o700, exist_ok=True)
        _pool_checkpoints(self._folder.state)
        if self._local.image:
            self._containers = self._open_docker(self._local.image)
        self._start_all([SCHEDULER])
        return replace(self._addresses[SCHEDULER], certs=read_certs(self._certs))

    def start_nodes(self) -> None:
        self._has_nodes = True
        self._start_all(self._nodes)

    def follow(self, job: JobStatus) -> None:
        """React to the job's status. Nodes start after its checks, so that errors come early."""
        if not self._has_nodes and JobState.CHECKING < job.state < JobState.DONE:
            self.start_nodes()
        if job.step > self._furthest_step:
            self._furthest_step, self._deaths = job.step, Counter()
        if self._relay and job.state is JobState.TRAINING and not self._has_trained:
            self._has_trained = True
            self._relay.begin()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def close(self) -> None:
        with self._starting:
            self._stopping = True
        for service in self._services.values():
            service.ask_to_stop()
        for service in self._services.values():
            service.stop()
        if self._relay:
            self._relay.close()
        if self._containers:
            self._containers.close()

    def _open_docker(self, image: str) -> Containers:
        try:
            from hecopipe.client.containers import Containers
        except ImportError:
            raise InputError("--containers needs an extra: pip install '.[docker]'") from None
        read_only = [self._certs, *self._model_dirs]
        return Containers(image, self._local.device, self._folder.path, read_only)

    def _start_all(self, hosts: list[str]) -> None:
        for host, service in [(host, self._start(host)) for host in hosts]:
            self._addresses[host] = service.read_address()
            if self._relay:
                self._relay.hosts[host] = self._addresses[host]
            threading.Thread(target=self._keep_alive, args=[host], daemon=True).start()

    def _start(self, host: str) -> Service | Container:
        name, arguments, scheduler = "scheduler", ["scheduler", "--no-mirror"], None
        if host != SCHEDULER:
            threads = self._local.threads or max(1, machine.cores() // len(self._nodes))
            name, scheduler = host, self._addresses[SCHEDULER]
            arguments = ["node", f"--name={name}", f"--device={self._local.device}"]
            arguments += [f"--threads={threads}", f"--gpu={self._nodes.index(host)}"]
        routes = self._relay.routes_from(host) if self._relay else {}
        state, log = (self._folder.state / name).resolve(), self._folder.logs / f"{name}.log"
        arguments += [f"--state={state}", f"--certs={self._certs}"]
        arguments += [f"--model-dir={folder}" for folder in self._model_dirs]
        arguments += [f"--route={peer}={address}" for peer, address in routes.items()]
        start = self._containers.start if self._containers else start_process
        launch = Launch(name, arguments, state, log, self._addresses.get(host), scheduler)
        self._services[host] = start(launch)
        return self._services[host]

    def _keep_alive(self, host: str) -> None:
        while True:
            (service := self._services[host]).wait()
            with self._starting:
                if self._stopping:
                    return None
                service.stop()
                error = service.exit_error()
                self._deaths[host] += 1
                try:
                    if isinstance(error, InputError) or self._deaths[host] >= _MAX_DEATHS:
                        raise error
                    self._say(f"{service.name} has ended, and is started again")
                    self._start(host)
                except HecopipeError as failure:
                    self.failure = self.failure or failure
                    return self.on_exit()


def _pool_checkpoints(state: Path) -> None:
    """Link all checkpoint parts into the scheduler's folder: a resumed run may have fewer nodes."""
    for part in list(state.glob(f"*/{FOLDER}/*/*.safetensors")):
        pooled = state / "scheduler" / FOLDER / part.parent.name / part.name
        if pooled.parent.is_dir() and not pooled.exists():
            try:
                os.link(part, pooled)
            except OSError:  # a file system without links
                shutil.copyfile(part, pooled)
