"""Reed-Solomon repair symbols, by ISA-L's Cauchy code: from pyeclib on Linux, and NumPy elsewhere.

A Cauchy code's repair symbol does not depend on how many others are made, which is what lets
redundancy be incremental. The library trusts its input, so every symbol here has passed a checksum.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache

from hecopipe.harq.packets import SYMBOL_BYTES, Buffer, symbol_count

if sys.platform == "linux":
    from pyeclib.ec_iface import ECDriver

    def _encode(block: bytes, sources: int, repairs: int) -> list[bytes]:
        driver, _ = _code(sources, _rounded_up(repairs))
        return [fragment[-SYMBOL_BYTES:] for fragment in driver.encode(block)[sources:]]

    def _decode(symbols: Mapping[int, bytes], sources: int) -> bytes:
        driver, headers = _code(sources, _rounded_up(max(symbols) - sources + 1))
        block: bytes = driver.decode([headers[index] + each for index, each in symbols.items()])
        return block

    @lru_cache(maxsize=256)
    def _code(sources: int, repairs: int) -> tuple[ECDriver, list[bytes]]:
        """Return a coder and its fragments' 80-byte headers, which sizes fix and are not sent."""
        driver = ECDriver(k=sources, m=repairs, ec_type="isa_l_rs_cauchy")
        zeros = driver.encode(bytes(sources * SYMBOL_BYTES))
        return driver, [each[:-SYMBOL_BYTES] for each in zeros]

else:
    from hecopipe.harq.cauchy import decode as _decode
    from hecopipe.harq.cauchy import encode as _encode


def repair_symbols(block: Buffer, at_least: int) -> list[bytes]:
    """Return the block's first repair symbols, `at_least` of them or more."""
    sources = symbol_count(len(block))
    if sources == 1:
        return [bytes(block)] * at_least  # a copy, which for a short message stays short
    return _encode(bytes(block).ljust(sources * SYMBOL_BYTES, b"\0"), sources, at_least)


def recover(symbols: Mapping[int, Buffer], block_bytes: int) -> bytes:
    """Decode a block from as many distinct symbols, by index, as it has source symbols."""
    sources, highest = symbol_count(block_bytes), max(symbols)
    if sources == 1:
        return bytes(symbols[highest])
    if highest < sources:
        return b"".join([symbols[index] for index in range(sources)])
    padded = {index: bytes(each).ljust(SYMBOL_BYTES, b"\0") for index, each in symbols.items()}
    return _decode(padded, sources)[:block_bytes]


def _rounded_up(repairs: int) -> int:
    return max(8, 1 << (repairs - 1).bit_length())
