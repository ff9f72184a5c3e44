"""Running each service of a local run in a Docker container. It needs the `docker` extra."""

from __future__ import annotations

import hashlib
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound
from docker.types import Mount
from huggingface_hub import get_token

from hecopipe.client.service import STOP_TIMEOUT_S, Launch, exit_error
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.model.library import hub_cache
from hecopipe.rpc.address import Address

LABEL = "hecopipe.run"
_PORT = 7470
_KILLED = 137
_INHERITED = ("HF_ENDPOINT", "HF_HUB_OFFLINE")


class Containers:
    """Start a run's containers on a private network. Mounts keep their host paths and owner."""

    def __init__(self, image: str, device: str, run: Path, read_only: Sequence[Path]) -> None:
        self._image, self._read_only = image, read_only
        self._name = f"hecopipe-{hashlib.sha256(os.fsencode(run.resolve())).hexdigest()[:8]}"
        self._labels = {LABEL: self._name}
        with _docker_errors("--containers needs a Docker engine that you may use"):
            self._engine = docker.from_env()
            self._info = self._engine.info()
            try:
                self._engine.images.get(image)
            except ImageNotFound:
                raise InputError(
                    f"Docker has no image {image}: build it with `docker build --tag {image} .`"
                ) from None
            self._has_gpu = device != "cpu" and "nvidia" in self._info["Runtimes"]
            self._remove_all()  # left behind by a run that was killed
            self._engine.networks.create(self._name, labels=self._labels)

    def start(self, launch: Launch) -> Container:
        is_scheduler = launch.scheduler is None
        arguments = [*launch.arguments, f"--listen=0.0.0.0:{_PORT}", "--exit-with-parent"]
        if not is_scheduler:
            arguments.append(f"--scheduler={self._name}-scheduler:{_PORT}")
        published = ("127.0.0.1", launch.address.port if launch.address else 0)
        writable = [launch.state, hub_cache()]
        environment = {"HF_HUB_CACHE": str(hub_cache()), "HF_HOME": "/tmp/huggingface"}
        if is_scheduler and (token := get_token()):
            environment["HF_TOKEN"] = token
        for folder in writable:
            folder.mkdir(parents=True, exist_ok=True)
        is_rootless = "name=rootless" in (self._info.get("SecurityOptions") or ())
        with _docker_errors(f"Docker could not start {launch.name}"):
            container = self._engine.containers.create(
                self._image,
                arguments,
                name=f"{self._name}-{launch.name}",
                labels=self._labels,
                network=self._name,
                ports={f"{_PORT}/tcp": published} if is_scheduler else {},
                mounts=[_mount(each, read_only=False) for each in writable]
                + [_mount(each, read_only=True) for each in self._read_only],
                environment=environment | {k: v for k, v in os.environ.items() if k in _INHERITED},
                user="0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}",
                group_add=[] if is_rootless else list(map(str, os.getgroups())),  # for GPU access
                runtime="nvidia" if self._has_gpu and not is_scheduler else None,
                stdin_open=True,
                read_only=True,
                tmpfs={"/tmp": ""},
                cap_drop=["ALL"],
                security_opt=["no-new-privileges"],
            )
            return Container(launch, container)

    def close(self) -> None:
        with suppress(DockerException, OSError):
            self._remove_all()
        self._engine.close()

    def _remove_all(self) -> None:
        own: Any = {"label": f"{LABEL}={self._name}"}
        for container in self._engine.containers.list(all=True, filters=own):
            container.remove(force=True)
        for network in self._engine.networks.list(filters=own):
            network.remove()


class Container:
    """Run a service in a container, which exits when this process closes its standard input."""

    def __init__(self, launch: Launch, container: Any) -> None:
        self.name, self._log, self._container = launch.name, launch.log, container
        self._input = container.attach_socket(params={"stdin": 1, "stream": 1})
        output = container.attach(stream=True, demux=True)
        container.start()
        self._status, self._listens = 1, False
        self._has_started, self._has_ended = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, args=[output], daemon=True).start()

    def read_address(self) -> Address:
        """Wait for the service's address. Only the scheduler's can be reached from the host."""
        self._has_started.wait()
        if not self._listens:
            raise self.exit_error()
        with _docker_errors(f"Docker cannot inspect {self.name}"):
            self._container.reload()
        published = self._container.ports.get(f"{_PORT}/tcp")
        if not published:
            return Address(self._container.name, _PORT)
        return Address("127.0.0.1", int(published[0]["HostPort"]))

    def wait(self) -> None:
        self._has_ended.wait()

    def exit_error(self) -> HecopipeError:
        return exit_error(self.name, self._status, self._log, was_killed=self._status == _KILLED)

    def ask_to_stop(self) -> None:
        with suppress(OSError, ValueError), socket.socket(fileno=os.dup(self._input.fileno())) as s:
            s.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        self.ask_to_stop()
        self._has_ended.wait(STOP_TIMEOUT_S)
        with suppress(DockerException, OSError):
            self._container.remove(force=True)
        self._input.close()

    def _follow(self, output: Iterator[tuple[bytes | None, bytes | None]]) -> None:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(DockerException, OSError), self._log.open("ab", buffering=0) as log:
                for announced, logged in output:
                    log.write(logged or b"")
                    if announced:
                        self._listens = True
                        self._has_started.set()
                self._status = self._container.wait()["StatusCode"]
        finally:
            self._has_started.set()
            self._has_ended.set()


def _mount(folder: Path, *, read_only: bool) -> Mount:
    return Mount(str(folder.absolute()), str(folder.resolve()), "bind", read_only)


@contextmanager
def _docker_errors(problem: str) -> Iterator[None]:
    try:
        yield
    except DockerException as error:
        raise InputError(f"{problem}: {getattr(error, 'explanation', None) or error}") from None
