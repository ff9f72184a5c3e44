"""Encoding a tensor with a named codec, and decoding any payload."""

from __future__ import annotations

import math

import torch

from hecopipe.codec import fixed, uniform
from hecopipe.codec.payload import (
    MAX_VALUES,
    Encoding,
    PayloadError,
    Reader,
    read_header,
    write_header,
)
from hecopipe.core.errors import InputError
from hecopipe.schema.spec import CodecName

_CPU = torch.device("cpu")
_FLOATS = {Encoding.FP32: torch.float32, Encoding.BF16: torch.bfloat16}
_MATRICES = {
    Encoding.INT8: fixed.read_int8,
    Encoding.CENTRED: uniform.read_centred,
    Encoding.DITHERED: uniform.read_dithered,
}
# Beyond this the quantizers' own arithmetic could overflow.
_MAX_QUANTIZED = 1e30


def encode(
    tensor: torch.Tensor, codec: CodecName, *, bits: float = 8.0, dither_seed: int | None = None
) -> bytes:
    """Return the payload for a tensor whose last dimension is channels.

    Only `adaptive` uses the keyword arguments. `bits` is the target per value, and `dither_seed`
    selects the unbiased rounding that gradients need.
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
    if codec == "fp32" or (peak := quantizable_peak(values)) is None:
        return write_header(Encoding.FP32, shape) + fixed.write_values(values, torch.float32)
    matrix = values.reshape(as_matrix(shape))
    if codec == "int8":
        return write_header(Encoding.INT8, shape) + fixed.write_int8(matrix)
    if dither_seed is None:
        return write_header(Encoding.CENTRED, shape) + uniform.write_centred(matrix, peak, bits)
    body = uniform.write_dithered(matrix, peak, bits, dither_seed)
    return write_header(Encoding.DITHERED, shape) + body


def quantizable_peak(values: torch.Tensor) -> float | None:
    """Return the largest magnitude, or None for a tensor that `encode` must refuse or keep exact.

    A value that is not finite must arrive as it is, so that the step is refused.
    """
    peak = uniform.peak_of(values) if values.numel() <= MAX_VALUES else math.inf
    return peak if peak < _MAX_QUANTIZED else None


def decode(
    payload: bytes | memoryview, device: torch.device = _CPU, max_values: int = MAX_VALUES
) -> torch.Tensor:
    """Return the fp32 tensor of a payload that `encode` made, or raise `PayloadError`."""
    reader = Reader(payload)
    encoding, shape = read_header(reader, max_values)
    if 0 in shape:
        values = torch.empty(0, device=device)
    elif encoding in _FLOATS:
        values = fixed.read_values(reader, math.prod(shape), _FLOATS[encoding], device)
    elif encoding in _MATRICES:
        values = _MATRICES[encoding](reader, *as_matrix(shape), device)
    else:
        raise PayloadError("it is one of a flow, and cannot be decoded alone")
    reader.finish()
    return values.view(shape)


def noise_variance(payload: bytes) -> float:
    """Return the variance of the adaptive codec's rounding noise, or 0 for other encodings."""
    reader = Reader(payload)
    encoding, _ = read_header(reader, MAX_VALUES)
    is_adaptive = encoding not in (*_FLOATS, Encoding.INT8)
    return uniform.read_step(reader) ** 2 / 12 if is_adaptive else 0.0


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1
