"""HOST:PORT, and the rule that plaintext stays on this machine unless the user says otherwise."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from hecopipe.errors import InputError

DEFAULT_SCHEDULER = "127.0.0.1:7470"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, insecure: bool) -> Address:
        match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
        if not match or int(match[3]) > 65535:
            raise InputError(f"{text!r} is not an address: write HOST:PORT, as {DEFAULT_SCHEDULER}")
        address = cls(match[1] or match[2], int(match[3]))
        if not insecure and not address.is_loopback:
            raise InputError(
                f"{address} is not a loopback address, and connections are neither encrypted nor "
                "authenticated: add --insecure if you trust that network"
            )
        return address

    @property
    def is_loopback(self) -> bool:
        ip = self._ip()
        return ip.is_loopback if ip else self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = self._ip()
        return ip is not None and ip.is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None
