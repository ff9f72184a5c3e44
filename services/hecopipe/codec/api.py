"""Encoding a tensor with a named codec, and decoding any payload."""

from __future__ import annotations

import math

import torch

from hecopipe.codec import fixed, uniform
from hecopipe.codec.payload import MAX_VALUES, Encoding, Reader, read_header, write_header
from hecopipe.codec.rotation import Rotator, Unrotator
from hecopipe.core.errors import InputError
from hecopipe.schema.spec import CodecName

_CPU = torch.device("cpu")
_FLOATS = {Encoding.FP32: torch.float32, Encoding.BF16: torch.bfloat16}
_UNIFORM = {Encoding.CENTRED: uniform.read_centred, Encoding.DITHERED: uniform.read_dithered}
# Beyond this the quantizers' own arithmetic could overflow.
_MAX_QUANTIZED = 1e30


def encode(
    tensor: torch.Tensor,
    codec: CodecName,
    *,
    bits: float = 8.0,
    dither_seed: int | None = None,
    rotator: Rotator | None = None,
) -> bytes:
    """Return the payload for a tensor whose last dimension is channels.

    Only `adaptive` uses the keyword arguments. `bits` is the target per value, before a `rotator`
    saves some of it. `dither_seed` selects the unbiased rounding that gradients need.
    """
    shape, values = tuple(tensor.shape), tensor.detach().float()
    if values.numel() > MAX_VALUES:
        raise InputError(
            f"a tensor of shape {shape} is over the limit of {MAX_VALUES} values: "
            "use more --microbatches"
        )
    if not values.numel():
        return write_header(Encoding.FP32, shape)
    if codec == "bf16":
        return write_header(Encoding.BF16, shape) + fixed.write_values(values, torch.bfloat16)
    peak = math.inf if codec == "fp32" else uniform.peak_of(values)
    if not peak < _MAX_QUANTIZED:  # NaN too: it must arrive, so that the step is refused
        return write_header(Encoding.FP32, shape) + fixed.write_values(values, torch.float32)
    matrix = values.reshape(_as_matrix(shape))
    if codec == "int8":
        return write_header(Encoding.INT8, shape) + fixed.write_int8(matrix)
    if dither_seed is None:
        body = uniform.write_centred(matrix, peak, bits, rotator)
        return write_header(Encoding.CENTRED, shape) + body
    body = uniform.write_dithered(matrix, peak, bits, dither_seed, rotator)
    return write_header(Encoding.DITHERED, shape) + body


def decode(
    payload: bytes | memoryview,
    device: torch.device = _CPU,
    max_values: int = MAX_VALUES,
    unrotator: Unrotator | None = None,
) -> torch.Tensor:
    """Return an fp32 tensor, or raise `PayloadError`. Use one `unrotator` per `Rotator`."""
    reader = Reader(payload)
    encoding, shape = read_header(reader, max_values)
    if 0 in shape:
        values = torch.empty(0, device=device)
    elif encoding in _FLOATS:
        values = fixed.read_values(reader, math.prod(shape), _FLOATS[encoding], device)
    elif encoding in _UNIFORM:
        values = _UNIFORM[encoding](reader, *_as_matrix(shape), device, unrotator or Unrotator())
    else:
        values = fixed.read_int8(reader, *_as_matrix(shape), device)
    reader.finish()
    return values.view(shape)


def noise_variance(payload: bytes) -> float:
    """Return the variance of the adaptive codec's rounding noise, or 0 for other encodings."""
    reader = Reader(payload)
    encoding, _ = read_header(reader, MAX_VALUES)
    if encoding not in _UNIFORM:
        return 0.0
    return uniform.read_step(reader) ** 2 / 12


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1
