"""Stored tensors as NumPy arrays, for a program that should not wait for torch to import."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.errors import InputError
from hecopipe.storage.weight_files import StoredTensor

Floats = NDArray[np.float32]
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}


def read_bytes(tensor: StoredTensor) -> NDArray[np.uint8]:
    """Map a tensor's bytes. Writing to the array does not change the file."""
    return np.memmap(tensor.path, np.uint8, "c", tensor.start, tensor.size)


def read_floats(tensor: StoredTensor) -> Floats:
    return read_rows(tensor, 0, math.prod(tensor.shape[:-1])).reshape(tensor.shape)


def read_rows(tensor: StoredTensor, start: int, end: int) -> Floats:
    """Return those rows in fp32. All dimensions but the last count as rows."""
    if FLOAT_BYTES.get(tensor.dtype, 0) * math.prod(tensor.shape) != tensor.size:
        raise InputError(f"the model's {tensor.name} is of a type that is not read: {tensor.dtype}")
    row_bytes = FLOAT_BYTES[tensor.dtype] * tensor.shape[-1]
    raw = np.fromfile(
        tensor.path, np.uint8, (end - start) * row_bytes, offset=tensor.start + start * row_bytes
    )
    return widened(raw, tensor.dtype).reshape(end - start, -1)


def widened(raw: NDArray[np.uint8], dtype: str) -> Floats:
    if dtype == "BF16":  # the high half of fp32, which NumPy has no type for
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view(f"<f{FLOAT_BYTES[dtype]}").astype(np.float32, copy=False)


def narrowed(values: Floats, dtype: str) -> NDArray[np.uint8]:
    """Return the values' bytes in that type, rounded to nearest and ties to even."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)
    return values.astype(f"<f{FLOAT_BYTES[dtype]}", copy=False).view(np.uint8)
