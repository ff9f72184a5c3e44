"""Choosing an encoding for a tensor, and finding it again from the payload."""

from __future__ import annotations

import math

import torch

from hecopipe.codec import fixed, uniform
from hecopipe.codec.payload import MAX_VALUES, Encoding, Reader, read_header, write_header
from hecopipe.errors import InputError
from hecopipe.spec import CodecName

_CPU = torch.device("cpu")
_FLOATS = {Encoding.FP32: torch.float32, Encoding.BF16: torch.bfloat16}
_MATRIX_READERS = {
    Encoding.INT8: fixed.read_int8,
    Encoding.CENTRED: uniform.read_centred,
    Encoding.DITHERED: uniform.read_dithered,
}
# Beyond this the quantizers' own arithmetic could overflow.
_LARGEST_QUANTIZED = 1e30


def encode(
    tensor: torch.Tensor, codec: CodecName, *, bits: float = 8.0, dither_seed: int | None = None
) -> bytes:
    """The last dimension is channels. Only `adaptive` uses `bits`, its target per value, and
    `dither_seed`, which asks for the unbiased rounding that gradients need."""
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
    peak = math.inf if codec == "fp32" else float(values.abs().amax())
    if not peak < _LARGEST_QUANTIZED:  # NaN too: it must arrive, so that the step is refused
        return write_header(Encoding.FP32, shape) + fixed.write_values(values, torch.float32)
    matrix = values.reshape(_as_matrix(shape))
    if codec == "int8":
        return write_header(Encoding.INT8, shape) + fixed.write_int8(matrix)
    if dither_seed is None:
        return write_header(Encoding.CENTRED, shape) + uniform.write_centred(matrix, peak, bits)
    body = uniform.write_dithered(matrix, peak, bits, dither_seed)
    return write_header(Encoding.DITHERED, shape) + body


def decode(
    payload: bytes, device: torch.device = _CPU, max_values: int = MAX_VALUES
) -> torch.Tensor:
    """An fp32 tensor, or a PayloadError."""
    reader = Reader(payload)
    encoding, shape = read_header(reader, max_values)
    if 0 in shape:
        values = torch.empty(0, device=device)
    elif encoding in _FLOATS:
        values = fixed.read_values(reader, math.prod(shape), _FLOATS[encoding], device)
    else:
        values = _MATRIX_READERS[encoding](reader, *_as_matrix(shape), device)
    reader.finish()
    return values.view(shape)


def noise_variance(payload: bytes) -> float:
    """What the adaptive codec's rounding added to each value; 0 for the other encodings."""
    reader = Reader(payload)
    encoding, _ = read_header(reader, MAX_VALUES)
    if encoding not in (Encoding.CENTRED, Encoding.DITHERED):
        return 0.0
    return uniform.read_step(reader) ** 2 / 12


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1
