"""A cluster on loopback whose services can be killed and started again, and its links cut."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from hecopipe.bench.faults.forked import Forked
from hecopipe.client.relay import Relay
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.emulator.scenario import Scenario
from hecopipe.rpc.address import Address
from hecopipe.schema.status import SCHEDULER, ClusterStatus


class Rig:
    """A cluster on loopback. With a `scenario`, its services talk through the emulator."""

    def __init__(
        self, folder: Path, scenario: Scenario | None = None, nodes: Sequence[str] = ()
    ) -> None:
        self.folder = folder
        self.services: dict[str, Forked] = {}
        self.addresses: dict[str, Address] = {}
        self.relay = Relay(scenario, 0, [SCHEDULER, *nodes]) if scenario else None
        self._settings: dict[str, tuple[Sequence[str], str]] = {}

    @property
    def scheduler(self) -> str:
        return str(self.addresses["scheduler"])

    def start_scheduler(self, *options: str, patch: str = "") -> Forked:
        self._settings["scheduler"] = ("scheduler", *options), patch
        return self.start("scheduler")

    def start_node(self, name: str, *options: str, patch: str = "") -> Forked:
        node = "node", f"--scheduler={self.scheduler}", f"--name={name}", "--threads=1"
        self._settings[name] = (*node, *options), patch
        return self.start(name)

    def start(self, name: str, *, keeps_disk: bool = True) -> Forked:
        """Start a service, or restart it on the same port, killing it first if it still runs."""
        (options, patch), host = self._settings[name], host_of(name)
        if old := self.services.get(name):
            old.kill()
            old.stop()
        if not keeps_disk:
            shutil.rmtree(self.folder / name)
        routes = self.relay.routes_from(host) if self.relay else {}
        arguments = [*options, *(f"--route={peer}={route}" for peer, route in routes.items())]
        arguments += [f"--listen={self.addresses.get(name, '127.0.0.1:0')}"]
        arguments += [f"--state={self.folder / name}"]
        self.services[name] = Forked(arguments, self.folder / f"{name}.log", patch)
        self.addresses[name] = self.services[name].read_address()
        if self.relay:
            self.relay.hosts[host] = self.addresses[name]
        return self.services[name]

    def status(self) -> ClusterStatus:
        with closing(SchedulerClient(self.addresses["scheduler"])) as client:
            return client.status()

    def close(self) -> None:
        for service in self.services.values():
            service.ask_to_stop()
        for service in self.services.values():
            service.stop()
        if self.relay:
            self.relay.close()


def host_of(service: str) -> str:
    """Return the name of a service's host in the emulator."""
    return SCHEDULER if service == "scheduler" else service
