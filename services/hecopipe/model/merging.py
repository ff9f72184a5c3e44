"""Merging a LoRA adapter into its base's files, some rows at a time, and without torch.

The scheduler works out which stored tensors each adapter changes. Any machine that has the base can
then merge, so only the adapter has to cross the network. All other tensors are copied as they are.
"""

from __future__ import annotations

import gzip
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hecopipe.schema.request import MERGE_FILE
from hecopipe.storage.arrays import FLOAT_BYTES, Floats, narrowed, read_floats, read_rows, widened
from hecopipe.storage.bitsandbytes import FourBitWeight, split_four_bit
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.stored import from_json, to_json
from hecopipe.storage.weight_files import (
    StoredTensor,
    Writable,
    shard_name,
    stored_tensors,
    tensors_in,
    write_index,
    write_tensors,
)

ADAPTER_FILE = "adapter_model.safetensors"
_VALUES_AT_ONCE = 1 << 20
_SAMPLED_ROWS = 16
# Rounding to the base's dtype drops changes under half its spacing. It must keep this much of them.
_MIN_KEPT_SHARE = 0.97
_DTYPES = {"bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Change:
    """What one adapter changes in one stored tensor.

    The adapter's change is a stack of `experts` matrices of (outputs, inputs). The tensor holds
    the stack's rows from `first_row` on; if `is_transposed`, each matrix the other way round.
    """

    tensor: str
    adapter: str  # the start of its keys in the adapter's file, or the key of the `tokens`' rows
    experts: int = 1
    first_row: int = 0
    is_transposed: bool = False
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Merge:
    base: ModelRef
    changes: tuple[Change, ...]
    scale: float
    widens: bool = False  # whether changed tensors are written in fp32


def write_plan(merge: Merge, folder: Path) -> None:
    (folder / MERGE_FILE).write_bytes(gzip.compress(to_json(merge).encode(), mtime=0))


def read_plan(folder: Path) -> Merge:
    return from_json(Merge, gzip.decompress((folder / MERGE_FILE).read_bytes()).decode())


def write_merged(
    merge: Merge,
    base: Path,
    adapter: Path,
    out: Path,
    on_bytes: Callable[[int, int], None] = lambda _, __: None,
) -> None:
    """Write the merged weights into `out`, with a shard for each of the base's."""
    shards = _shards(merge, base, adapter)
    done, total = 0, sum(each.size for shard in shards for each in shard)
    out.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards, 1):
        write_tensors(shard, out / shard_name(number, len(shards)))
        on_bytes(done := done + sum(each.size for each in shard), total)
    if len(shards) > 1:
        write_index(out)


def rounding_loses(merge: Merge, base: Path, adapter: Path) -> bool:
    """Return whether the base's dtype would lose the changes, by each tensor's first rows."""
    kept = whole = 0.0
    for shard in _shards(replace(merge, widens=False), base, adapter):
        for each in (each for each in shard if isinstance(each, _Merged)):
            before = each.base_rows(0, min(_SAMPLED_ROWS, each.shape[-2]))
            before = widened(narrowed(before, each.dtype), each.dtype)
            change = each.changed(before.copy(), 0) - before
            after = widened(narrowed(before + change, each.dtype), each.dtype)
            kept += float(np.vdot(after - before, change))
            whole += float(np.vdot(change, change))
    return kept < _MIN_KEPT_SHARE * whole


def _shards(merge: Merge, base: Path, adapter: Path) -> list[list[Writable]]:
    factors = {each.name: each for each in tensors_in(adapter / ADAPTER_FILE)}
    changes, shards = defaultdict(list), defaultdict[Path, list[Writable]](list)
    for change in merge.changes:
        changes[change.tensor].append(change)
    plain, four_bit = split_four_bit(stored_tensors(base))
    for each in plain:
        merged = _Merged(each, changes[each.name], factors, merge)
        shards[each.path].append(merged if changes[each.name] else each)
    for weight in four_bit:
        shards[weight.parts[""].path].append(_Merged(weight, changes[weight.name], factors, merge))
    return [shards[path] for path in sorted(shards)]


class _Merged:
    """A tensor of the base with its changes, which is computed as it is written."""

    def __init__(
        self,
        base: StoredTensor | FourBitWeight,
        changes: Sequence[Change],
        factors: Mapping[str, StoredTensor],
        merge: Merge,
    ) -> None:
        self._base, self._changes, self._factors, self._scale = base, changes, factors, merge.scale
        self.name, self.shape = base.name, base.shape
        if isinstance(base, StoredTensor):
            own = base.dtype
        else:
            own = _DTYPES.get(str(base.state.get("dtype")), "F32")
        self.dtype = "F32" if merge.widens else own
        self.size = FLOAT_BYTES.get(self.dtype, 0) * math.prod(self.shape)

    def pieces(self) -> Iterator[bytes]:
        *stacked, height, width = self.shape
        at_once = max(1, _VALUES_AT_ONCE // width)
        for first in range(0, math.prod(stacked) * height, height):  # a piece is of one expert
            for start in range(first, first + height, at_once):
                rows = self.base_rows(start, min(start + at_once, first + height))
                yield narrowed(self.changed(rows, start), self.dtype).tobytes()

    def base_rows(self, start: int, end: int) -> Floats:
        if isinstance(self._base, StoredTensor):
            return read_rows(self._base, start, end)
        return self._base.rows(start, end)

    def changed(self, rows: Floats, start: int) -> Floats:
        """Apply the changes to rows of one matrix, of which the first is the tensor's `start`."""
        for change in self._changes:
            if change.tokens:
                trained = read_floats(self._factors[change.adapter])
                for token, row in zip(change.tokens, trained, strict=True):
                    if 0 <= token - start < len(rows):
                        rows[token - start] = row
            else:
                rows += self._scale * self._product(change, change.first_row + start, len(rows))
        return rows

    def _product(self, change: Change, start: int, count: int) -> Floats:
        down, up = (self._factors[f"{change.adapter}.lora_{each}.weight"] for each in "AB")
        (outputs, _), (ranks, inputs) = up.shape, down.shape
        expert, row = divmod(start, inputs if change.is_transposed else outputs)
        rank = ranks // change.experts
        right = read_rows(down, expert * rank, (expert + 1) * rank)
        if change.is_transposed:
            left = read_floats(up)[:, expert :: change.experts]
            return right[:, row : row + count].T @ left.T
        return read_rows(up, row, row + count)[:, expert :: change.experts] @ right
