"""Announcing this device by mDNS, and finding the others. Nothing that it finds is trusted."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import re
import secrets
import socket
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import psutil
from zeroconf import DNSQuestionType, Error, IPVersion, ServiceInfo, ServiceStateChange
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from hecopipe.core.errors import describe
from hecopipe.membership.device import PORT_COUNT
from hecopipe.rpc.address import Address

log = logging.getLogger(__name__)
# It logs a traceback for an address that has gone, and for a stranger's malformed packet.
logging.getLogger("zeroconf").setLevel(logging.CRITICAL)

SERVICE_TYPE = "_hecopipe._tcp.local."
MAX_DEVICES, MAX_ADDRESSES = 256, 8
_INSTANCE = re.compile(r"([0-9a-f]{32})-[0-9a-f]{8}\." + re.escape(SERVICE_TYPE))
_SEARCH_S, _POLL_S = 1.5, 2.0


class Sighting(NamedTuple):
    fingerprint: str  # as the device claims
    addresses: tuple[Address, ...]  # with its first port


def sighting_of(info: ServiceInfo, *, on_loopback: bool) -> Sighting | None:
    match, port = _INSTANCE.fullmatch(info.name), info.port or 0
    if not match or not 0 < port <= 65536 - PORT_COUNT:
        return None
    hosts = map(ipaddress.IPv4Address, info.parsed_addresses(IPVersion.V4Only)[:MAX_ADDRESSES])
    # A stranger's announcement must not point this device at its own loopback services.
    usable = (
        Address(str(host), port)
        for host in hosts
        if host.is_loopback == on_loopback and not (host.is_unspecified or host.is_multicast)
    )
    return Sighting(match[1], tuple(usable))


class Discovery:
    """Uses the interface of `host`, or for 0.0.0.0 those that the device has at each moment."""

    def __init__(self, host: str) -> None:
        self._listen = Address(host, 0)
        self._zeroconf: AsyncZeroconf | None = None
        self._hosts: list[str] = []

    async def run(self, fingerprint: str = "", port: int = 0) -> NoReturn:
        """Start again whenever the addresses change. With a `fingerprint`, announce the device."""
        try:
            while True:
                if (hosts := self.own_hosts()) != self._hosts:
                    await self._close()
                    await self._open(hosts, fingerprint, port)
                await asyncio.sleep(_POLL_S)
        finally:
            await self._close()

    def own_hosts(self) -> list[str]:
        if not self._listen.is_wildcard:
            return [self._listen.host]
        up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
        found = (each for name, own in psutil.net_if_addrs().items() if name in up for each in own)
        hosts = sorted({each.address for each in found if each.family == socket.AF_INET})
        return [each for each in hosts if not each.startswith("127.")] or ["127.0.0.1"]

    async def search(self) -> list[Sighting]:
        """Ask who is there, and return the answers of the next few seconds."""
        if (own := self._zeroconf) is None:
            await asyncio.sleep(_POLL_S / 10)
            return []
        names: dict[str, None] = {}

        def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
            is_there = state_change is not ServiceStateChange.Removed
            if is_there and len(names) < MAX_DEVICES and _INSTANCE.fullmatch(name):
                names[name] = None

        # Answers by multicast: another program on this device may get those that are not.
        asking: dict[str, Any] = {"question_type": DNSQuestionType.QM}
        with suppress(Error, OSError):  # it was closed meanwhile
            async with AsyncServiceBrowser(own.zeroconf, SERVICE_TYPE, [on_change], **asking):
                await asyncio.sleep(_SEARCH_S)
            infos = [AsyncServiceInfo(SERVICE_TYPE, name) for name in names]
            await asyncio.gather(*(e.async_request(own.zeroconf, 1000, **asking) for e in infos))
            on_loopback = self._hosts[0].startswith("127.")
            return list(filter(None, (sighting_of(e, on_loopback=on_loopback) for e in infos)))
        return []

    async def _open(self, hosts: list[str], fingerprint: str, port: int) -> None:
        self._hosts = hosts
        try:
            self._zeroconf = AsyncZeroconf(interfaces=hosts, ip_version=IPVersion.V4Only)
            if fingerprint:
                # A new name each time, so that no cache holds it and no stranger can take it.
                name = f"{fingerprint}-{secrets.token_hex(4)}"
                info = AsyncServiceInfo(
                    SERVICE_TYPE, f"{name}.{SERVICE_TYPE}", port,
                    parsed_addresses=hosts[:MAX_ADDRESSES], server=f"{name}.local.",
                )  # fmt: skip
                await self._zeroconf.async_register_service(info, cooperating_responders=True)
        except (Error, OSError, RuntimeError, ValueError) as error:
            log.warning("mDNS does not work here (%s): give `join` --scheduler", describe(error))

    async def _close(self) -> None:
        own, self._zeroconf = self._zeroconf, None
        if own:
            with suppress(Error, OSError):
                await own.async_close()
