"""Packet protection against reading, forgery and replay: token | counter | AES-GCM(packet)."""

from __future__ import annotations

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_BYTES = 32
TOKEN_BYTES = 4
_HEADER = struct.Struct("<IQ")
_TAG_BYTES = 16
SEAL_BYTES = _HEADER.size + _TAG_BYTES
# How far behind the newest a datagram may arrive and still be accepted, once.
_REPLAY_WINDOW = 1024
_REPLAY_MASK = (1 << _REPLAY_WINDOW) - 1


def token_of(datagram: bytes) -> int:
    return int.from_bytes(datagram[:TOKEN_BYTES], "little")


class Seal:
    """Protects one end's datagrams. The header is the nonce; each direction has its own key."""

    def __init__(self, secret: bytes, salt: bytes, token: int, *, is_sender: bool) -> None:
        keys = HKDF(hashes.SHA256(), 64, salt, b"hecopipe link v1").derive(secret)
        forward, back = AESGCM(keys[:32]), AESGCM(keys[32:])
        self._out, self._in = (forward, back) if is_sender else (back, forward)
        self._token = token
        self._sent = self._newest = 0
        self._seen = 1  # bit i: the counter `_newest - i` has been accepted

    def close(self, packet: bytes) -> bytes:
        self._sent += 1
        header = _HEADER.pack(self._token, self._sent)
        return header + self._out.encrypt(header, packet, None)

    def open(self, datagram: bytes) -> bytes | None:
        """Decrypt a datagram. Return None if it is damaged, forged or replayed."""
        if len(datagram) <= SEAL_BYTES:
            return None
        counter = _HEADER.unpack_from(datagram)[1]
        behind = self._newest - counter
        if behind >= _REPLAY_WINDOW or (behind >= 0 and self._seen >> behind & 1):
            return None
        try:
            packet = self._in.decrypt(datagram[: _HEADER.size], datagram[_HEADER.size :], None)
        except InvalidTag:
            return None
        if behind > 0:
            self._seen |= 1 << behind
        else:
            self._newest = counter
            self._seen = (self._seen << min(-behind, _REPLAY_WINDOW) | 1) & _REPLAY_MASK
        return packet
