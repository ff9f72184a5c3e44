"""Which rows each step trains on, and how they are split into microbatches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hecopipe.data.rows import Row, Rows
from hecopipe.pipeline.messages import NO_TARGET, Microbatch
from hecopipe.seeds import derive_seed


def steps_for_epochs(rows: int, batch_size: int, epochs: float) -> int:
    return max(1, math.ceil(round(epochs * math.ceil(rows / batch_size), 6)))


def training_batch(rows: Rows, batch_size: int, seed: int, step: int) -> list[Row]:
    """A function of seed and step alone. An epoch shows each row once; its end may be short."""
    epoch, place = divmod(step - 1, math.ceil(len(rows) / batch_size))
    chosen = _shuffled(len(rows), seed, epoch)[place * batch_size : (place + 1) * batch_size]
    return [rows[index] for index in chosen.tolist()]


def evaluation_batches(rows: Rows, batch_size: int) -> Iterator[list[Row]]:
    for start in range(0, len(rows), batch_size):
        yield [rows[index] for index in range(start, min(start + batch_size, len(rows)))]


def count_targets(batch: Sequence[Row]) -> int:
    return sum(len(row.targets) - row.targets.count(NO_TARGET) for row in batch)


def split_batch(batch: Sequence[Row], microbatches: int) -> tuple[Microbatch, ...]:
    """As even as can be, each padded on the right to its longest row."""
    count = min(microbatches, len(batch))
    edges = [len(batch) * part // count for part in range(count + 1)]
    return tuple(_pad(batch[edges[part] : edges[part + 1]]) for part in range(count))


def _pad(rows: Sequence[Row]) -> Microbatch:
    length = max(len(row.inputs) for row in rows)
    inputs: list[int] = []
    targets: list[int] = []
    for row in rows:
        padding = length - len(row.inputs)
        inputs += [*row.inputs, *[0] * padding]
        targets += [*row.targets, *[NO_TARGET] * padding]
    return Microbatch(len(rows), tuple(inputs), tuple(targets))


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    # NumPy promises the same raw stream in every version, but not the same shuffle.
    keys = np.random.PCG64(derive_seed(seed, "order", epoch)).random_raw(count)
    return np.argsort(keys, kind="stable")
