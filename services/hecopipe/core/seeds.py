"""Seeds derived from their purpose, so that results do not depend on placement or timing."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
