"""Entropy coding of a matrix of levels, each in the context of the size that is expected of it.

That size is the product of a scale for its row and one for its column, both in octaves. A
dithered level is also far likelier to be off zero where the dither is large, and in its direction.
Levels are sorted by context on the GPU if they are there, and otherwise by NumPy.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hecopipe.codec.bits import BitReader, BitWriter, Integers
from hecopipe.codec.payload import Reader
from hecopipe.codec.rice import read_groups, write_groups

Floats = NDArray[np.float32]
_CPU = torch.device("cpu")
_LOWEST, _HIGHEST = -7, 20  # octaves
_DITHER_EDGES = (0.25, 0.4)
_CLASSES = len(_DITHER_EDGES) + 1
# A column is taken to have this many more levels of the usual size, or chance would set its scale.
_PRIOR_LEVELS = 6.0
# The low bits of large levels are noise, and are written as they are.
_RAW_BITS = np.arange(_LOWEST, _HIGHEST + 1).clip(0).repeat(_CLASSES)


def write_matrix(matrix: torch.Tensor, dither: Floats | None = None) -> bytes:
    levels, out, device = _array(matrix.to(torch.int32), matrix.device), BitWriter(), matrix.device
    usual, rows, columns = _octaves(matrix)
    sides = np.concatenate(([usual], rows, columns))
    write_groups(out, _zigzag(sides), np.array([1 + len(rows), len(columns)]))
    order, sizes = _grouped(usual, rows, columns, dither, device)
    if dither is not None:
        levels = levels * _array(_signs(dither), device)
    numbers = _array(_zigzag(levels).reshape(-1)[order], _CPU)
    widths = _RAW_BITS[_RAW_BITS > 0].repeat(sizes[_RAW_BITS > 0])
    large = numbers[len(numbers) - len(widths) :]
    out.fields(large, widths)
    large >>= widths
    write_groups(out, numbers, sizes)
    return out.finish()


def read_matrix(
    reader: Reader, rows: int, columns: int, device: torch.device, dither: Floats | None = None
) -> torch.Tensor:
    source = BitReader(reader)
    sides = _unzigzag(read_groups(source, np.array([1 + rows, columns])))
    order, sizes = _grouped(sides[0], sides[1 : 1 + rows], sides[1 + rows :], dither, device)
    widths = _RAW_BITS[_RAW_BITS > 0].repeat(sizes[_RAW_BITS > 0])
    low_bits, numbers = source.fields(widths), read_groups(source, sizes)
    large = numbers[len(numbers) - len(widths) :]
    large[:] = large << widths | low_bits
    levels = _array(torch.empty((rows, columns), dtype=torch.int32, device=device), device)
    levels.reshape(-1)[order] = _unzigzag(_array(numbers, device))
    if dither is not None:
        levels *= _array(_signs(dither), device)
    return torch.as_tensor(levels).to(device, torch.float32)


def _array(values: NDArray[Any] | torch.Tensor, device: torch.device) -> Any:
    """Return a tensor for CUDA, and for any other device a NumPy array, which is faster there."""
    if device.type == "cuda":
        return torch.as_tensor(values, device=device)
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else values


def _octaves(matrix: torch.Tensor) -> tuple[int, NDArray[np.int32], NDArray[np.int32]]:
    """Return the usual level's octave, and how far each row and column is from it."""
    logs = matrix.abs().log1p_()  # so that an outlier hardly counts
    rows, columns = (logs.mean(dim=side).cpu().numpy() for side in (1, 0))
    usual = max(float(np.median(columns)), float(columns.mean()) / 2, 2.0**_LOWEST)
    prior = _PRIOR_LEVELS / min(usual, 1) / len(rows)
    shrunk = np.where(columns > 3 * usual, columns, (columns + prior * usual) / (1 + prior))

    def octaves(mean_logs: Any) -> Any:
        return np.log2(np.expm1(np.maximum(mean_logs, 2.0 ** (_LOWEST - 2))))

    centre = round(float(octaves(usual)))
    by_row = octaves(rows) - octaves(rows.mean()) + octaves(usual) - centre
    by_column = octaves(shrunk) - octaves(usual)
    return centre, by_row.round().astype(np.int32), by_column.round().astype(np.int32)


def _grouped(
    usual: int,
    rows: NDArray[np.int32],
    columns: NDArray[np.int32],
    dither: Floats | None,
    device: torch.device,
) -> tuple[Any, Integers]:
    """Return the order that sorts the levels by context, and the size of each context."""
    by_row, by_column = (
        _array(each.clip(-60, 60).astype(np.int8), device) for each in (rows + usual, columns)
    )
    octaves = (by_row[:, None] + by_column).clip(_LOWEST, _HIGHEST)
    contexts = (octaves - _LOWEST) * _CLASSES
    if dither is not None:
        magnitudes = abs(_array(dither, device)) * (octaves < 0)  # it says little of larger levels
        for edge in _DITHER_EDGES:
            contexts += magnitudes > edge
    contexts, edges = contexts.reshape(-1), np.arange(len(_RAW_BITS) + 1, dtype=np.int8)
    if isinstance(contexts, torch.Tensor):
        contexts, order = contexts.sort(stable=True)
        return order, np.diff(_array(torch.searchsorted(contexts, _array(edges, device)), _CPU))
    order = contexts.argsort(kind="stable")
    return order, np.diff(contexts.searchsorted(edges, sorter=order))


def _signs(dither: Floats) -> NDArray[np.int8]:
    """Return the signs that make a level in the dither's direction -1, the first after 0."""
    return (dither < 0).view(np.int8) * np.int8(2) - np.int8(1)


def _zigzag(levels: NDArray[Any]) -> NDArray[Any]:
    numbers: NDArray[Any] = (levels << 1) ^ (levels >> 31)
    return numbers


def _unzigzag(numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    levels: NDArray[np.int32] = (numbers >> 1) ^ -(numbers & 1)
    return levels
