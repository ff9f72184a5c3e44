"""Choosing the four consecutive ports that a device listens on."""

from __future__ import annotations

import random
import socket
import time
from collections.abc import Iterator

from hecopipe.core.errors import HecopipeError
from hecopipe.membership.device import DEFAULT_PORT, PORT_COUNT, Settings

_SPARE_PORTS = range(20_000, 30_000, PORT_COUNT)  # below those that the system hands out
_TRIES = 20
_RELEASE_S = 6.0  # for the services of a process that was killed


def check_host(host: str) -> None:
    """A missing address is no bad input, since at boot the network may be yet to come up."""
    try:
        socket.create_server((host, 0)).close()
    except OSError:
        raise HecopipeError(f"this device has no address {host}: give another --listen") from None


def first_ports(settings: Settings) -> Iterator[int]:
    """Yield first ports to try: the device's own, and unless its user chose that, free others."""
    give_up_at = time.monotonic() + _RELEASE_S
    while settings.port and not _are_free(settings.host, settings.port):
        if time.monotonic() > give_up_at:
            break
        time.sleep(0.2)
    if settings.is_port_given and settings.port:
        yield settings.port
        return
    usual = [] if settings.is_port_given else [settings.port or DEFAULT_PORT]
    ports = *usual, *random.sample(_SPARE_PORTS, _TRIES)
    yield from (port for port in ports if _are_free(settings.host, port))
    yield ports[-1]  # whose error then says what is wrong


def _are_free(host: str, first: int) -> bool:
    try:
        for port in range(first, first + PORT_COUNT):
            with socket.create_server((host, port)), socket.socket(type=socket.SOCK_DGRAM) as udp:
                udp.bind((host, port))
    except OSError:
        return False
    return True
