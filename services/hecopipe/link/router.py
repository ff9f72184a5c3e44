"""Routing each message that a service receives to the plan that it belongs to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hecopipe.core.errors import PeerError
from hecopipe.rpc.envelope import Body, decode_envelope


class Recipient(Protocol):
    def receive(self, sender: str, body: Body, release: Callable[[], None]) -> None: ...

    def on_bad_message(self, sender: str, error: PeerError) -> None: ...


class Router:
    """Lets several plans share a service's links, and drops messages of plans that have ended."""

    def __init__(self) -> None:
        self.recipients: dict[int, Recipient] = {}  # by plan ID

    def receive(self, sender: str, data: bytearray, release: Callable[[], None]) -> None:
        try:
            if found := decode_envelope(data, self.recipients):
                return self.recipients[found[0]].receive(sender, found[1], release)
        except PeerError as error:
            for recipient in self.recipients.values():
                recipient.on_bad_message(sender, error)
        return release()
