"""Apply the emulator to real packets between network namespaces. This needs root and iproute2.

Host i is a namespace with one TUN device at 10.77.0.(i+1). The calling process forwards their
packets, so the programs under test run elsewhere: in children started with `launcher`.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import shutil
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.emulator.network import Network
from hecopipe.emulator.scenario import Scenario

_SUBNET = bytes([10, 77, 0])
_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001


def host_address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def check_available() -> None:
    if os.geteuid() or not shutil.which("ip") or not Path("/dev/net/tun").exists():
        raise InputError(
            "real packets need network namespaces: run this as root, with iproute2 and /dev/net/tun"
        )


class Airlink:
    def __init__(self, scenario: Scenario, hosts: int, tcp: str = "cubic", seed: int = 0) -> None:
        """Create the hosts, with `tcp` as their default TCP congestion control."""
        check_available()
        self.network: Network[tuple[int, bytes]] = Network(scenario, seed)
        self.namespaces = [f"hecopipe-{os.getpid()}-{id(self):x}-{host}" for host in range(hosts)]
        with ExitStack() as stack:
            hosts_by_name = zip(self.namespaces, range(hosts), strict=True)
            self._devices = [_add_host(stack, name, host, tcp) for name, host in hosts_by_name]
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def launcher(self, host: int) -> list[str]:
        """Return the words to put before a command to run it on a host."""
        return ["ip", "netns", "exec", self.namespaces[host]]

    def _deliver(self, now: float) -> None:
        for (target, packet), arrived in self.network.advance(now):
            if arrived:
                os.write(self._devices[target], packet)

    def _read(self, device: int) -> None:
        source, now = self._devices.index(device), time.monotonic()
        with suppress(BlockingIOError):
            for _ in range(64):
                packet = os.read(device, 2048)
                target = packet[19] - 1
                is_ours = packet[0] >> 4 == 4 and packet[16:19] == _SUBNET
                if is_ours and 0 <= target < len(self._devices):
                    self.network.offer(now, source, target, len(packet), (target, packet))


def forward(airs: Sequence[Airlink], until: Callable[[], bool], ask_every_s: float = 0.05) -> None:
    """Forward packets until `until` returns true. The clock is `time.monotonic`, as on a host."""
    owners, ask_at = {device: air for air in airs for device in air._devices}, 0.0
    while True:
        now = time.monotonic()
        if now >= ask_at:
            if until():
                return
            ask_at = now + ask_every_s
        for air in airs:
            air._deliver(now)
        due = min([ask_at, *(air.network.next_event_at() for air in airs)])
        for device in select.select(owners, [], [], max(0.0, due - time.monotonic()))[0]:
            owners[device]._read(device)


def _add_host(stack: ExitStack, name: str, host: int, tcp: str) -> int:
    subprocess.run(["ip", "netns", "add", name], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", name])
    with ThreadPoolExecutor(1) as spare_thread:  # This thread stays inside the namespace.
        device = spare_thread.submit(_open_device, name).result()
    stack.callback(os.close, device)
    # The congestion control is set on the route, because a namespace's sysctl accepts only the
    # algorithms that the system allows.
    script = (
        "link set lo up\nlink set air0 txqueuelen 10000 up\n"
        f"addr add {host_address(host)}/24 dev air0 noprefixroute\n"
        f"route add 10.77.0.0/24 dev air0 congctl {tcp}\n"
    )
    subprocess.run(["ip", "-n", name, "-batch", "-"], input=script, text=True, check=True)
    return device


def enter_namespace(namespace: str) -> None:
    """Move the calling thread, and the threads that it later starts, into a network namespace."""
    with Path("/run/netns", namespace).open() as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def _open_device(namespace: str) -> int:
    enter_namespace(namespace)
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"air0", _TUN_WITHOUT_HEADER))
    return device
