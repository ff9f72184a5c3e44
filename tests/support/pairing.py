"""Feeding arbitrary bytes to all that a stranger can reach on a device: pairing, and mDNS."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

from spake2 import SPAKE2_A, SPAKE2_B
from zeroconf import DNSIncoming, DNSOutgoing, ServiceInfo

from hecopipe.core.errors import PeerError
from hecopipe.membership import discovery, pairing
from hecopipe.membership.codes import Invitation, Invitations, JoinCode
from hecopipe.membership.device import Device, Identity
from hecopipe.membership.roster import Member

_CODE = JoinCode("ABC", "123456")


def framed(*messages):
    return b"".join(len(each).to_bytes(4, "big") + each for each in messages)


class PairingTarget:
    def __init__(self, folder):
        self._device, self._invitations = Device.found_cluster(folder, "first"), Invitations()
        self._server = pairing.PairingServer(self._device, self._invitations)
        self._own = Member("new", Identity.new().certificate)
        hello = pairing.MAGIC + _CODE.label.encode() + SPAKE2_A(b"a guess").start()
        answer = b"\0" + SPAKE2_B(b"a guess").start()
        self.seeds = [framed(hello, bytes(40)), framed(answer, bytes(40)), framed(b"\2")]

    def feed(self, data):
        """Give the bytes to each side, as all that the other sends. Neither may pair."""
        self._invitations._by_label = {_CODE.label: Invitation(_CODE, 1, float("inf"))}
        asyncio.run(self._feed(data))
        assert len(self._device.roster.members) == 1

    async def _feed(self, data):
        with suppress(PeerError):
            await self._server.answer(_wire(data), "a stranger")
        with suppress(PeerError, pairing.NotPaired):
            await pairing.Applicant(_CODE, self._own).pair(_wire(data))
            raise AssertionError("it has paired")


def announcement():
    name = f"{'a' * 32}-{'b' * 8}"
    info = ServiceInfo(
        discovery.SERVICE_TYPE, f"{name}.{discovery.SERVICE_TYPE}", 7470,
        parsed_addresses=["10.0.0.1"], server=f"{name}.local.",
    )  # fmt: skip
    message = DNSOutgoing(0x8400)
    for record in (info.dns_pointer(), info.dns_service(), info.dns_text(), *info.dns_addresses()):
        message.add_answer_at_time(record, 0)
    return message.packets()[0]


def feed_announcement(data):
    """Parse a packet as the mDNS library does, and read a device from its records."""
    records = DNSIncoming(data).answers()
    hosts = [each.address for each in records if len(getattr(each, "address", b"")) == 4]
    for each in (each for each in records if hasattr(each, "port")):
        info = ServiceInfo(discovery.SERVICE_TYPE, f"a.{discovery.SERVICE_TYPE}", each.port)
        info.name, info.addresses = each.name, hosts
        if found := discovery.sighting_of(info, on_loopback=False):
            assert len(found.addresses) <= discovery.MAX_ADDRESSES
            assert not any(address.is_loopback for address in found.addresses)


def _wire(data):
    (reader := asyncio.StreamReader()).feed_data(data)
    reader.feed_eof()
    return pairing.Wire(reader, SimpleNamespace(write=len, drain=lambda: asyncio.sleep(0)))
