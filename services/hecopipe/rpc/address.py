"""HOST:PORT, and the rule that plaintext stays on this machine unless the user says otherwise."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.core.errors import InputError

if TYPE_CHECKING:
    from hecopipe.rpc.certs import Certs

DEFAULT_SCHEDULER = "127.0.0.1:7470"


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    certs: Certs | None = field(default=None, compare=False, repr=False)  # None for plaintext
    # For a paired cluster's scheduler, which may move: it returns where that is now.
    relocate: Callable[[], Address] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str, *, insecure: bool) -> Address:
        match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
        if not match or int(match[3]) > 65535:
            raise InputError(f"{text!r} is not an address: write HOST:PORT, as {DEFAULT_SCHEDULER}")
        address = cls(match[1] or match[2], int(match[3]))
        if not insecure and not address.is_loopback:
            raise InputError(
                f"{address} is not a loopback address: add --certs DIR (`hecopipe certs DIR` makes "
                "one), or --insecure if you trust everyone on that network"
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


@dataclass(frozen=True)
class Trust:
    """The --certs and --insecure options, which apply to all of a process's connections."""

    certs: Certs | None = None
    insecure: bool = False

    @classmethod
    def of(cls, folder: Path | None, *, insecure: bool) -> Trust:
        if folder is None:
            return cls(None, insecure)
        from hecopipe.rpc.certs import follow_certs

        return cls(follow_certs(folder))

    @property
    def scope(self) -> str:
        """A name that all services with these credentials share."""
        return self.certs.scope if self.certs else "plaintext"

    def parse(self, text: str) -> Address:
        address = Address.parse(text, insecure=self.insecure or self.certs is not None)
        return replace(address, certs=self.certs)
