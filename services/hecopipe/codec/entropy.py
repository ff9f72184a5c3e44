"""Entropy coding, with zstd, of quantization levels: small whole numbers, held as floats.

Values are zigzagged (0, -1, 1, -2, ...) and written as three streams: narrow symbols, a byte for
each value that overflowed its symbol, and four more for each that overflowed that. So an outlier
costs a few bytes and no accuracy. zstd's Huffman stage spends at least a bit per byte, which is
why narrow symbols are packed several to a byte.
"""

from __future__ import annotations

import struct
import threading

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray

from hecopipe.codec.payload import PayloadError, Reader

# Quantized noise has no repeats worth finding: the smallest search leaves only the Huffman stage.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=1
)
_SYMBOL_BITS = (1, 2, 4, 8)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def write_levels(levels: torch.Tensor) -> bytes:
    return write_integers(levels.cpu().numpy())


def read_levels(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    levels = torch.from_numpy(read_integers(reader, rows * columns))
    return levels.to(device).view(rows, columns)


def write_integers(values: NDArray[np.float32]) -> bytes:
    """Encode whole numbers that fit in int32. For speed, only outliers are widened to 32 bits."""
    flat = values.reshape(-1)
    narrow = flat.clip(-128, 127).astype(np.int8)
    zigzag = ((narrow + narrow) ^ (narrow >> 7)).view(np.uint8)
    bits = _symbol_bits(zigzag)
    escape = (1 << bits) - 1
    if bits == 8:  # 127, and all that were clipped to it, share 254
        zigzag[flat > 127] = escape
    wide = flat[np.flatnonzero(zigzag >= escape)].astype(np.int32)
    over = ((wide << 1) ^ (wide >> 31)).view(np.uint32) - escape
    far_over = (over[over >= 255] - 255).astype("<u4")
    symbols = _pack(zigzag.clip(0, escape), bits)
    streams = symbols, np.minimum(over, 255).astype(np.uint8), far_over.view(np.uint8)
    return bytes([bits]) + b"".join(map(_write_stream, streams))


def read_integers(reader: Reader, count: int) -> NDArray[np.float32]:
    (bits,) = reader.unpack("<B")
    if bits not in _SYMBOL_BITS:
        raise PayloadError(f"its symbols have {bits} bits, and must have 1, 2, 4 or 8")
    symbols = _unpack(_read_stream(reader, -(-count * bits // 8)), bits)[:count]
    escape = (1 << bits) - 1
    escaped = np.flatnonzero(symbols == escape)
    over = _read_stream(reader, escaped.size).astype(np.uint32)
    far = np.flatnonzero(over == 255)
    over[far] += _read_stream(reader, 4 * far.size).view("<u4")
    over += escape
    values = ((symbols >> 1).view(np.int8) ^ -(symbols & 1).view(np.int8)).astype(np.float32)
    values[escaped] = (over >> 1).view(np.int32) ^ -(over & 1).view(np.int32)
    return values


def _write_stream(data: NDArray[np.uint8]) -> bytes:
    frame = _contexts.compressor.compress(data.data) if data.size else b""
    return struct.pack("<I", len(frame)) + frame


def _read_stream(reader: Reader, size: int) -> NDArray[np.uint8]:
    frame = reader.take(*reader.unpack("<I"))
    if not frame and not size:
        return np.empty(0, np.uint8)
    try:
        # zstd allocates what the frame claims, so the claim is checked first.
        if zstandard.frame_content_size(frame) != size:
            raise PayloadError(f"a stream does not hold the {size} bytes that the shape implies")
        return np.frombuffer(_contexts.decompressor.decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise PayloadError(f"a stream does not decompress ({error})") from None


def _symbol_bits(zigzag: NDArray[np.uint8]) -> int:
    """Return the narrowest width that 90% of values fit: escapes are no larger, but slower."""
    sample = zigzag[:: max(1, zigzag.size // 2048) | 1]
    for bits in _SYMBOL_BITS[:-1]:
        if np.count_nonzero(sample >= (1 << bits) - 1) <= 0.1 * sample.size:
            return bits
    return _SYMBOL_BITS[-1]


def _pack(symbols: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    if bits == 1:
        return np.packbits(symbols, bitorder="little")
    while bits < 8:
        if symbols.size % 2:
            symbols = np.append(symbols, np.uint8(0))
        pairs = symbols.view("<u2")
        symbols = (pairs | (pairs >> (8 - bits))).astype(np.uint8)
        bits *= 2
    return symbols


def _unpack(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    if bits == 1:
        return np.unpackbits(packed, bitorder="little")
    width = 4
    while width >= bits:
        wide, mask = packed.astype("<u2"), (1 << width) - 1
        packed = ((wide | (wide << (8 - width))) & (mask | mask << 8)).view(np.uint8)
        width //= 2
    return packed
