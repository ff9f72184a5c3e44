"""Randomness that depends on what it is for, and not on where or when it is drawn."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
