"""Which rows each step trains on, and how they are split into microbatches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.seeds import derive_seed
from hecopipe.data.rows import TokenDataset, TokenSequence
from hecopipe.pipeline.messages import NO_TARGET, Microbatch
from hecopipe.schema.spec import TrainSpec


def steps_for_epochs(rows: int, batch_size: int, epochs: float) -> int:
    return max(1, math.ceil(round(epochs * math.ceil(rows / batch_size), 6)))


@dataclass(frozen=True)
class Partitioning:
    """Which rows a step trains on: a function of seed and step alone.

    The rows are dealt at random into one lane for each place in a batch, and a partition is every
    n-th lane. So partitions are fixed, and together make the same batch however many there are.
    An epoch shows each row once; its end may be short.
    """

    count: int
    batch_size: int
    seed: int
    partitions: int = 1

    @classmethod
    def of(cls, count: int, spec: TrainSpec) -> Partitioning:
        return cls(count, spec.batch_size, spec.seed, spec.workers or 1)

    def batch(self, step: int) -> list[int]:
        return _present(self._lanes(step))

    def rows(self, partition: int, step: int) -> list[int]:
        return _present(self._lanes(step)[partition :: self.partitions])

    def rows_until(self, partition: int, last_step: int) -> list[int]:
        """All that the partition shows up to that step, sorted."""
        first_epoch = _epoch(self.count, min(self.batch_size, self.count), self.seed, 0)
        return sorted(_present(first_epoch[:last_step, partition :: self.partitions].ravel()))

    def _lanes(self, step: int) -> NDArray[np.intp]:
        epoch, place = divmod(step - 1, math.ceil(self.count / self.batch_size))
        return _epoch(self.count, min(self.batch_size, self.count), self.seed, epoch)[place, :]


def training_batch(
    rows: TokenDataset, batch_size: int, seed: int, step: int
) -> list[TokenSequence]:
    return [rows[index] for index in Partitioning(len(rows), batch_size, seed).batch(step)]


def shuffled(count: int, seed: int) -> NDArray[np.intp]:
    return np.argsort(_keys(count, seed), kind="stable")


def evaluation_batches(rows: TokenDataset, batch_size: int) -> Iterator[list[TokenSequence]]:
    for start in range(0, len(rows), batch_size):
        yield [rows[index] for index in range(start, min(start + batch_size, len(rows)))]


def count_targets(batch: Sequence[TokenSequence]) -> int:
    return sum(len(row.targets) - row.targets.count(NO_TARGET) for row in batch)


def split_batch(batch: Sequence[TokenSequence], microbatches: int) -> tuple[Microbatch, ...]:
    """As even as can be, each padded on the right to its longest row."""
    count = min(microbatches, len(batch))
    edges = [len(batch) * part // count for part in range(count + 1)]
    return tuple(_pad(batch[edges[part] : edges[part + 1]]) for part in range(count))


def _pad(rows: Sequence[TokenSequence]) -> Microbatch:
    length = max(len(row.inputs) for row in rows)
    inputs: list[int] = []
    targets: list[int] = []
    for row in rows:
        padding = length - len(row.inputs)
        inputs += [*row.inputs, *[0] * padding]
        targets += [*row.targets, *[NO_TARGET] * padding]
    return Microbatch(len(rows), tuple(inputs), tuple(targets))


@lru_cache(maxsize=2)
def _epoch(count: int, lanes: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """A line for each step, and a column for each lane, with -1 where a lane has run out."""
    dealt = np.pad(shuffled(count, derive_seed(seed, "lanes")), (0, -count % lanes))
    dealt[count:] = -1
    keys = _keys(len(dealt), derive_seed(seed, "order", epoch))
    keys[count:] = np.iinfo(keys.dtype).max
    order = keys.reshape(-1, lanes).argsort(axis=0, kind="stable")
    return np.take_along_axis(dealt.reshape(-1, lanes), order, axis=0)


def _keys(count: int, seed: int) -> NDArray[np.uint64]:
    # NumPy promises the same raw stream in every version, but not the same shuffle.
    return np.random.PCG64(seed).random_raw(count)


def _present(indices: NDArray[np.intp]) -> list[int]:
    present: list[int] = indices[indices >= 0].tolist()
    return present
