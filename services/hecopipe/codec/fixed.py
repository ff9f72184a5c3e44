"""The fixed-rate encodings: fp32, bf16, and int8 with a scale per token."""

from __future__ import annotations

import torch

from hecopipe.codec.payload import Reader


def write_values(values: torch.Tensor, dtype: torch.dtype) -> memoryview:
    return values.to(dtype).reshape(-1).view(torch.uint8).cpu().numpy().data


def read_values(
    reader: Reader, count: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    # A copy, since torch wants memory that is writable and aligned.
    raw = bytearray(reader.take(count * dtype.itemsize))
    return torch.frombuffer(raw, dtype=dtype).to(device).float()


def write_int8(matrix: torch.Tensor) -> bytes:
    scales = (matrix.abs().amax(dim=1, keepdim=True) / 127).clamp_min_(1e-36)
    levels = (matrix / scales).round_()
    return b"".join((write_values(scales, torch.float32), write_values(levels, torch.int8)))


def read_int8(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    scales = read_values(reader, rows, torch.float32, device)
    levels = read_values(reader, rows * columns, torch.int8, device)
    return levels.view(rows, columns).mul_(scales.unsqueeze(1))
