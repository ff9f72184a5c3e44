"""Compression of a whole model's flattened gradient, in pieces.

Its layers differ in scale by orders of magnitude, and Adam scales the small ones up, so one step
for all would bury them in noise. Each block is divided by its own mean magnitude first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from hecopipe.codec import api
from hecopipe.codec.entropy import read_levels, write_levels
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.core.seeds import derive_seed
from hecopipe.schema.spec import CodecName

_PIECE_VALUES = 1 << 21
_BLOCK_VALUES = 128
_PLAIN, _SCALED = b"\0", b"\1"
# A block's size is sent in half octaves, counted from this one up; 0 stands for all zeros.
_MIN_OCTAVE = -100


def pieces_of(vector: torch.Tensor) -> Sequence[torch.Tensor]:
    return torch.split(vector, _PIECE_VALUES)


def paired(vector: torch.Tensor, payloads: Sequence[bytes]) -> Iterator[tuple[torch.Tensor, bytes]]:
    pieces = pieces_of(vector)
    if len(pieces) != len(payloads):
        raise PayloadError(f"it has {len(payloads)} pieces, but the model has {len(pieces)}")
    return zip(pieces, payloads, strict=True)


def encode_gradient(
    vector: torch.Tensor, codec: CodecName, bits: float, seed: int
) -> tuple[tuple[bytes, ...], float]:
    """Return a payload per piece, and the ratio of rounding noise to the scaled values' power."""
    payloads, noise, power = [], 0.0, 0.0
    for index, piece in enumerate(pieces_of(vector)):
        padded = torch.nn.functional.pad(piece, (0, -len(piece) % _BLOCK_VALUES))
        blocks = padded.view(-1, _BLOCK_VALUES)
        sizes = blocks.abs().mean(dim=1)
        if codec != "adaptive" or not sizes.isfinite().all():
            payloads.append(_PLAIN + api.encode(blocks, "fp32" if codec == "adaptive" else codec))
            continue
        levels = ((sizes.log2() - _MIN_OCTAVE) * 2).round_().clamp_min_(0)
        used = levels > 0
        scaled = blocks[used].div_(_scales(levels[used]))
        payload = api.encode(scaled, codec, bits=bits, dither_seed=derive_seed(seed, index))
        changes = levels.diff(prepend=levels.new_zeros(1))
        payloads.append(_SCALED + write_levels(changes) + payload)
        noise += api.noise_variance(payload) * scaled.numel()
        power += float(scaled.norm()) ** 2
    return tuple(payloads), noise / power if power else 0.0


def add_gradient(total: torch.Tensor, payloads: Sequence[bytes], weight: float) -> None:
    for piece, payload in paired(total, payloads):
        count = -(-len(piece) // _BLOCK_VALUES)
        reader = Reader(payload)
        if reader.take(1) == _PLAIN:
            blocks = _read_blocks(reader, count, total.device)
        else:
            levels = read_levels(reader, 1, count, total.device).flatten().cumsum_(dim=0)
            used = levels > 0
            blocks = total.new_zeros(count, _BLOCK_VALUES)
            scaled = _read_blocks(reader, int(used.sum()), total.device)
            blocks[used] = scaled.mul_(_scales(levels[used]))
        piece.add_(blocks.flatten()[: len(piece)], alpha=weight)


def _scales(levels: torch.Tensor) -> torch.Tensor:
    return (levels / 2 + _MIN_OCTAVE).exp2_().unsqueeze(1)


def _read_blocks(reader: Reader, count: int, device: torch.device) -> torch.Tensor:
    blocks = api.decode(reader.rest(), device, max(1, count) * _BLOCK_VALUES)
    if blocks.shape != (count, _BLOCK_VALUES):
        raise PayloadError(f"expected {count} blocks, but got the shape {tuple(blocks.shape)}")
    return blocks
