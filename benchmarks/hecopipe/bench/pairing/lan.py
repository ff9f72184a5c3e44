"""Network namespaces on a switch of their own, which reaches no other network. It needs root."""

from __future__ import annotations

import secrets
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager


class Lan(AbstractContextManager["Lan"]):
    def __init__(self, hosts: Sequence[str]) -> None:
        self._prefix, self._made = f"hecopipe-{secrets.token_hex(3)}-", list[str]()
        self.hosts = hosts
        try:
            self._add("switch")
            self._ip("switch", "link add hub up type bridge mcast_snooping 0")
            for index, host in enumerate(hosts):
                self._add(host)
                peer = f"peer name eth0 netns {self._prefix}{host}"
                self._ip("switch", f"link add port{index} up master hub type veth {peer}")
                self._ip(host, "link set lo up")
                self._ip(host, "link set eth0 up")
            self.renumber(0)
        except (OSError, subprocess.CalledProcessError):
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", name], check=False)

    def launcher(self, host: str) -> list[str]:
        return ["ip", "netns", "exec", self._prefix + host]

    def renumber(self, subnet: int) -> None:
        """Give every host a new address, as a new router does."""
        self.addresses = {host: f"10.77.{subnet}.{10 + n}" for n, host in enumerate(self.hosts)}
        for host, address in self.addresses.items():
            self._ip(host, "address flush dev eth0")
            self._ip(host, f"address add {address}/24 dev eth0")

    def plug(self, host: str, *, is_in: bool) -> None:
        self._ip(
            "switch",
            f"link set port{self.hosts.index(host)} {'master hub' if is_in else 'nomaster'}",
        )

    def block_multicast(self) -> None:
        for index in range(len(self.hosts)):
            self._ip("switch", f"link set port{index} type bridge_slave mcast_flood off")

    def _add(self, name: str) -> None:
        subprocess.run(["ip", "netns", "add", self._prefix + name], check=True, capture_output=True)
        self._made.append(self._prefix + name)

    def _ip(self, namespace: str, command: str) -> None:
        subprocess.run(["ip", "-n", self._prefix + namespace, *command.split()], check=True)
