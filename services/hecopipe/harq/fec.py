"""Reed-Solomon repair symbols, from pyeclib's ISA-L Cauchy code.

A Cauchy code's repair symbol does not depend on how many others are made, which is what lets
redundancy be incremental. The library trusts its input, so every symbol here has passed a checksum.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from pyeclib.ec_iface import ECDriver

from hecopipe.harq.packets import SYMBOL_BYTES, Buffer, symbol_count


def repair_symbols(block: Buffer, at_least: int) -> list[bytes]:
    """Return the block's first repair symbols, `at_least` of them or more."""
    sources = symbol_count(len(block))
    if sources == 1:
        return [bytes(block)] * at_least  # a copy, which for a short message stays short
    driver, _ = _code(sources, _rounded_up(at_least))
    fragments = driver.encode(bytes(block).ljust(sources * SYMBOL_BYTES, b"\0"))
    return [fragment[-SYMBOL_BYTES:] for fragment in fragments[sources:]]


def recover(symbols: Mapping[int, Buffer], block_bytes: int) -> bytes:
    """Decode a block from as many distinct symbols, by index, as it has source symbols."""
    sources, highest = symbol_count(block_bytes), max(symbols)
    if sources == 1:
        return bytes(symbols[highest])
    if highest < sources:
        return b"".join([symbols[index] for index in range(sources)])
    driver, headers = _code(sources, _rounded_up(highest - sources + 1))
    fragments = [headers[i] + bytes(each).ljust(SYMBOL_BYTES, b"\0") for i, each in symbols.items()]
    block: bytes = driver.decode(fragments)
    return block[:block_bytes]


def _rounded_up(repairs: int) -> int:
    return max(8, 1 << (repairs - 1).bit_length())


@lru_cache(maxsize=256)
def _code(sources: int, repairs: int) -> tuple[ECDriver, list[bytes]]:
    """Return a coder and its fragments' 80-byte headers, which sizes fix and so are not sent."""
    driver = ECDriver(k=sources, m=repairs, ec_type="isa_l_rs_cauchy")
    return driver, [each[:-SYMBOL_BYTES] for each in driver.encode(bytes(sources * SYMBOL_BYTES))]
