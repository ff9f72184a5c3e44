"""Pairing: SPAKE2 turns a join code into keys, under which certificate and roster change hands.

    device   "HCP1", the code's label, SPAKE2's message A
    cluster  a verdict, SPAKE2's message B
    device   sealed: its name and certificate
    cluster  a verdict, sealed: the roster, or why it is refused

Each message has its length before it, in four bytes. The cluster sends nothing that a guess could
be tested against until the device has shown that it has the key.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from contextlib import closing, suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from spake2 import SPAKE2_A, SPAKE2_B

from hecopipe.core.errors import HecopipeError, PeerError, describe
from hecopipe.membership.codes import (
    LABEL_LENGTH,
    MAX_WRONG_GUESSES,
    Invitation,
    Invitations,
    JoinCode,
    Verdict,
)
from hecopipe.membership.device import Device
from hecopipe.membership.roster import Member, Roster
from hecopipe.storage.stored import from_json, pack, to_json

log = logging.getLogger(__name__)

MAGIC = b"HCP1"
TIMEOUT_S = 20.0
MAX_CONNECTIONS, MAX_PER_HOST = 64, 8
MAX_REQUEST_BYTES, _MAX_ROSTER_BYTES = 4096, 256 << 10
_SPAKE2_BYTES = 33
_HELLO_BYTES = len(MAGIC) + LABEL_LENGTH + _SPAKE2_BYTES
_SIDES = {"idA": b"hecopipe device", "idB": b"hecopipe cluster"}
_NONCE = bytes(12)  # each key seals one message


class NotPaired(HecopipeError):
    def __init__(self, verdict: Verdict, reason: str = "") -> None:
        super().__init__(reason or verdict.name.lower())
        self.verdict = verdict


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, max_bytes: int) -> bytes:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if not 0 < size <= max_bytes:
                raise PeerError(f"a pairing message of {size:,} bytes")
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise PeerError("the pairing was broken off") from None

    async def write(self, message: bytes) -> None:
        self._writer.write(len(message).to_bytes(4, "big") + message)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


class Applicant:
    """The side of the device that joins."""

    def __init__(self, code: JoinCode, own: Member) -> None:
        self._code, self._own = code, own
        self.proofs = 0  # each lets whoever answers test one guess

    async def pair(self, wire: Wire) -> Roster:
        exchange = SPAKE2_A(str(self._code).encode(), **_SIDES)
        await wire.write(MAGIC + self._code.label.encode() + exchange.start())
        verdict, answer = _split(await wire.read(1 + _SPAKE2_BYTES))
        if verdict is not Verdict.ACCEPTED:
            raise NotPaired(verdict)
        up, down = _keys(exchange, answer)
        if self.proofs >= MAX_WRONG_GUESSES:
            raise PeerError("too many devices have claimed to know the code")
        self.proofs += 1
        await wire.write(up.encrypt(_NONCE, to_json(self._own).encode(), None))
        verdict, sealed = _split(await wire.read(_MAX_ROSTER_BYTES))
        if verdict not in (Verdict.ACCEPTED, Verdict.REFUSED):
            raise NotPaired(verdict)
        if (content := _open(down, sealed, bytes([verdict]))) is None:
            raise NotPaired(Verdict.WRONG)
        if verdict is Verdict.REFUSED:
            raise NotPaired(verdict, content.decode(errors="replace")[:300])
        if (roster := Roster.unpacked(content)).find(self._own.fingerprint) is None:
            raise PeerError("the cluster's roster lacks this device")
        return roster


class PairingServer:
    """The cluster's side. It is all that a stranger on the network can talk to, besides mDNS."""

    def __init__(self, device: Device, invitations: Invitations) -> None:
        self._device, self._invitations, self._open = device, invitations, Counter[str]()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host = (writer.get_extra_info("peername") or ("",))[0]
        with closing(Wire(reader, writer)) as wire:
            if self._open.total() >= MAX_CONNECTIONS or self._open[host] >= MAX_PER_HOST:
                return
            self._open += Counter([host])
            try:
                with suppress(PeerError, OSError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.answer(wire, host), TIMEOUT_S)
            finally:
                self._open -= Counter([host])

    async def answer(self, wire: Wire, host: str) -> None:
        hello = await wire.read(_HELLO_BYTES)
        if len(hello) != _HELLO_BYTES or not hello.startswith(MAGIC):
            raise PeerError("that is no pairing message")
        label = hello[len(MAGIC) : -_SPAKE2_BYTES].decode("latin-1")
        if (invitation := self._invitations.find(label)) is None:
            return await wire.write(bytes([Verdict.UNKNOWN]))
        invitation.exchanges += 1
        if verdict := self._verdict(invitation):
            return await wire.write(bytes([verdict]))
        exchange = SPAKE2_B(str(invitation.code).encode(), **_SIDES)
        answer = exchange.start()
        up, down = _keys(exchange, hello[-_SPAKE2_BYTES:])
        await wire.write(bytes([Verdict.ACCEPTED]) + answer)
        verdict, content = self._decide(invitation, up, await wire.read(MAX_REQUEST_BYTES), host)
        head = bytes([verdict])
        return await wire.write(head + (down.encrypt(_NONCE, content, head) if content else b""))

    def _verdict(self, invitation: Invitation) -> Verdict:
        return invitation.verdict() if self._device.is_leader else Verdict.ENDED

    def _decide(
        self, invitation: Invitation, key: AESGCM, sealed: bytes, host: str
    ) -> tuple[Verdict, bytes]:
        """Test one guess. Nothing is awaited here, so guesses in parallel are counted too."""
        if verdict := self._verdict(invitation):
            return verdict, b""
        if (content := _open(key, sealed, None)) is None:
            invitation.wrong_guesses += 1
            sequel = "; the code is ended" if invitation.verdict() else ""
            log.warning("%s tried a wrong join code%s", host, sequel)
            return Verdict.WRONG, b""
        try:
            newcomer = from_json(Member, content.decode())
            if not invitation.has_room_for(newcomer.fingerprint):
                return Verdict.USED, b""
            self._device.change_roster(lambda roster: roster.admitting(newcomer))
        except (HecopipeError, ValueError, OSError, RecursionError) as error:
            return Verdict.REFUSED, describe(error).encode(errors="replace")
        invitation.admitted.add(newcomer.fingerprint)
        roster = self._device.roster
        log.info("%s has joined, from %s", roster.name_of(newcomer.fingerprint), host)
        return Verdict.ACCEPTED, pack(roster)


def _split(message: bytes) -> tuple[Verdict, bytes]:
    if message[0] > max(Verdict):
        raise PeerError("that is no pairing message")
    return Verdict(message[0]), message[1:]


def _keys(exchange: Any, message: bytes) -> tuple[AESGCM, AESGCM]:
    """Finish the exchange, and return the keys towards the cluster and from it."""
    if len(message) != _SPAKE2_BYTES:
        raise PeerError("that is no SPAKE2 message")
    try:
        shared = exchange.finish(message)
    except Exception:  # the library has no common class for its errors
        raise PeerError("that is no SPAKE2 message") from None
    keys = HKDF(hashes.SHA256(), 64, None, b"hecopipe pairing v1").derive(shared)
    return AESGCM(keys[:32]), AESGCM(keys[32:])


def _open(key: AESGCM, sealed: bytes, head: bytes | None) -> bytes | None:
    try:
        return key.decrypt(_NONCE, sealed, head)
    except InvalidTag:
        return None
