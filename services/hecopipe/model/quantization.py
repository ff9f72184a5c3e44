"""Storing a frozen weight in 16, 8 or 4 bits, and widening some of its rows again.

bitsandbytes has kernels for this, but its arm64 wheels do not run on a Jetson.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_VALUES_AT_ONCE = 1 << 20
# In 4 bits a group's largest value, with its sign, is its scale. The levels have the least squared
# error on bell-shaped weights, by Lloyd's algorithm, with 0 and 1 kept exact.
_GROUP, _MIN_GROUP = 32, 8
_LEVELS = (
    -0.8645, -0.6709, -0.5169, -0.3893, -0.2796, -0.1809, -0.0888, 0.0,
    0.0855, 0.1734, 0.2668, 0.3684, 0.4833, 0.6178, 0.7836, 1.0,
)  # fmt: skip
_STEPS = 1024  # for each unit, in the table that finds the nearest level


@dataclass(frozen=True)
class Quantized:
    """A weight as it is stored. All its dimensions but the last are rows."""

    codes: torch.Tensor  # 16-bit floats, int8, or two 4-bit codes to a byte, the first high
    scales: torch.Tensor | None = None  # of each row in 8 bits, and of each group in 4
    levels: torch.Tensor | None = None  # what each 4-bit code stands for

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, columns = self.codes.shape
        return *rows, columns * (1 if self.levels is None else 2)

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        named = {"codes": self.codes, "scales": self.scales, "levels": self.levels}
        return {name: each for name, each in named.items() if each is not None}

    def to(self, device: torch.device) -> Quantized:
        return Quantized(**{name: each.to(device) for name, each in self.parts.items()})

    def select(self, index: int) -> Quantized:
        """Return one matrix of a stack of them, such as one expert's."""
        scales = None if self.scales is None else self.scales[index]
        return Quantized(self.codes[index], scales, self.levels)

    def rows(self, which: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        codes = self.codes[which]
        if self.scales is None:
            return codes.to(dtype)
        scales = self.scales[which].float()
        if self.levels is None:
            return (codes * scales).to(dtype)
        values = self._pairs.index_select(0, codes.flatten().int()).view(torch.float32)
        return values.view(*scales.shape, -1).mul_(scales.unsqueeze(-1)).flatten(-2).to(dtype)

    def blocks(self, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield a matrix's blocks of rows, widened, each in the memory of the one before.

        Under a memory budget, fresh memory for each would spend half the time in page faults.
        """
        wide = indices = None
        packed, table, exact = self._lookup(dtype)
        for which in row_blocks(self.shape, self.codes.device):
            codes = packed[which]
            if wide is None or indices is None:
                wide = codes.new_empty((len(codes), self.shape[1]), dtype=exact)
                indices = codes.new_empty(0 if table is None else codes.shape, dtype=torch.int)
            block = wide[: len(codes)]
            if table is None:
                block.copy_(codes)
            else:
                places = indices[: len(codes)].copy_(codes).flatten()
                torch.index_select(table, 0, places, out=block.view(torch.int64).view(-1))
            if self.scales is not None:
                scales = self.scales[which].to(exact)
                block.view(*scales.shape, -1).mul_(scales.unsqueeze(-1))
            yield which, block.to(dtype)

    def _lookup(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None, torch.dtype]:
        """Return the codes, any table that widens each to 64 bits, and the type of the result."""
        if self.levels is None:
            return self.codes, None, dtype if self.scales is None else torch.float32
        # A processor pays for each lookup, and in bf16 one can widen four codes.
        if dtype == torch.bfloat16 and self.codes.is_cpu and not self.shape[-1] % 4:
            return self.codes.view(torch.uint16), _quads(tuple(self.levels.tolist())), dtype
        return self.codes, self._pairs, torch.float32

    @cached_property
    def _pairs(self) -> torch.Tensor:
        """Each byte's two levels as one 64-bit word, so that one lookup widens both."""
        assert self.levels is not None
        return torch.cartesian_prod(self.levels, self.levels).view(torch.int64).flatten()


@cache
def _quads(levels: tuple[float, ...]) -> torch.Tensor:
    """Return the four levels of each two bytes, in bf16. The first byte is the low one."""
    values = torch.cartesian_prod(*[torch.tensor(levels, dtype=torch.bfloat16)] * 4)
    return values.roll(2, dims=1).view(torch.int64).flatten()


def quantize(weight: torch.Tensor, form: str, device: torch.device) -> Quantized:
    """Store a weight on `device`, converting a block of rows at a time.

    A weight whose rows do not divide into groups gets 8 bits instead of 4.
    """
    if form in FLOATS:
        return Quantized(weight.to(device, FLOATS[form]))
    (*rows, columns), flat = weight.shape, weight.flatten(0, -2)
    group = math.gcd(columns, _GROUP)
    levels = (
        torch.tensor(_LEVELS, device=device) if form == "int4" and group >= _MIN_GROUP else None
    )
    if levels is None:
        codes = torch.empty(flat.shape, dtype=torch.int8, device=device)
        scales = torch.empty((len(flat), 1), device=device)
    else:
        codes = torch.empty((len(flat), columns // 2), dtype=torch.uint8, device=device)
        scales = torch.empty((len(flat), columns // group), dtype=torch.bfloat16, device=device)
    for part in row_blocks(flat.shape, device):
        block = flat[part].to(device, torch.float32)
        codes[part], scales[part] = _to_int8(block) if levels is None else _to_int4(block, group)
    return Quantized(codes.view(*rows, -1), scales.view(*rows, -1), levels)


def row_blocks(shape: Sequence[int], device: torch.device) -> Iterator[slice]:
    at_once = _VALUES_AT_ONCE * (1 if device.type == "cpu" else 4)  # a CPU's block fits its cache
    count = max(1, at_once // math.prod(shape[1:]))
    return (slice(start, start + count) for start in range(0, shape[0], count))


def _to_int8(block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = block.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (block / scales).round_(), scales


def _to_int4(block: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = block.view(len(block), -1, group)
    low, high = groups.amin(dim=-1), groups.amax(dim=-1)
    scales = torch.where(high >= -low, high, low).bfloat16()
    factors = (_STEPS / scales.float()).nan_to_num_(0, 0, 0).unsqueeze(-1)
    places = (groups * factors).add_(_STEPS + 0.5).nan_to_num_().clamp_(0, 2 * _STEPS).int()
    codes = _nearest(block.device).index_select(0, places.flatten()).view(len(block), -1, 2)
    return codes[..., 0] << 4 | codes[..., 1], scales


@cache
def _nearest(device: torch.device) -> torch.Tensor:
    distances = torch.linspace(-1, 1, 2 * _STEPS + 1).unsqueeze(1) - torch.tensor(_LEVELS)
    return distances.abs().argmin(dim=1).to(device, torch.uint8)
