"""Which rows each step trains on, and how they are split into microbatches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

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
    """Maps a step to the indices of its rows, as a function of the seed and the step alone.

    The rows are split at random into one lane for each position in a batch, and a partition is
    every n-th lane. So partitions are fixed, and together make the same batch however many there
    are. An epoch visits each row once; its last batch may be short.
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
        """Return the sorted indices of all rows that a partition uses up to `last_step`."""
        first_epoch = _epoch(self.count, min(self.batch_size, self.count), self.seed, 0)
        return sorted(_present(first_epoch[:last_step, partition :: self.partitions].ravel()))

    def _lanes(self, step: int) -> NDArray[np.intp]:
        epoch, offset = divmod(step - 1, math.ceil(self.count / self.batch_size))
        return _epoch(self.count, min(self.batch_size, self.count), self.seed, epoch)[offset, :]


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


def split_batch(
    batch: Sequence[TokenSequence], microbatches: int, slices: int = 1
) -> tuple[Microbatch, ...]:
    """Split a batch as evenly as possible, and right-pad each microbatch to its longest row,
    or so that each of its `slices` has a token."""
    count = min(microbatches, len(batch))
    edges = [len(batch) * part // count for part in range(count + 1)]
    return tuple(_pad(batch[edges[part] : edges[part + 1]], slices) for part in range(count))


class Slice(NamedTuple):
    """A stretch of a microbatch's rows. An array is empty if the request left those tokens out."""

    start: int
    inputs: NDArray[np.int64]  # from the rows' beginning to the stretch's end
    targets: NDArray[np.int64]  # of the stretch alone


def slice_of(microbatches: Sequence[Microbatch], number: int, slices: int) -> Slice:
    """Return slice `number`, counted through all microbatches, of which each has `slices`."""
    batch, index = microbatches[number // slices], number % slices
    inputs, targets = (
        np.array(each, np.int64).reshape(batch.rows, -1) for each in (batch.inputs, batch.targets)
    )
    length = max(inputs.shape[1], targets.shape[1])
    start, end = length * index // slices, length * (index + 1) // slices
    return Slice(start, inputs[:, :end], targets[:, start:end])


def _pad(rows: Sequence[TokenSequence], min_length: int) -> Microbatch:
    length = max(min_length, *(len(row.inputs) for row in rows))
    inputs: list[int] = []
    targets: list[int] = []
    for row in rows:
        padding = length - len(row.inputs)
        inputs += [*row.inputs, *[0] * padding]
        targets += [*row.targets, *[NO_TARGET] * padding]
    lengths, counts = (len(row.inputs) for row in rows), (count_targets([row]) for row in rows)
    return Microbatch(len(rows), tuple(inputs), tuple(targets), tuple(lengths), tuple(counts))


@lru_cache(maxsize=2)
def _epoch(count: int, lanes: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """Return an epoch's row indices in the shape (steps, lanes), with -1 where a lane has ended."""
    assigned = np.pad(shuffled(count, derive_seed(seed, "lanes")), (0, -count % lanes))
    assigned[count:] = -1
    keys = _keys(len(assigned), derive_seed(seed, "order", epoch))
    keys[count:] = np.iinfo(keys.dtype).max
    order = keys.reshape(-1, lanes).argsort(axis=0, kind="stable")
    return np.take_along_axis(assigned.reshape(-1, lanes), order, axis=0)


def _keys(count: int, seed: int) -> NDArray[np.uint64]:
    # NumPy promises the same raw stream in every version, but not the same shuffle.
    return np.random.PCG64(seed).random_raw(count)


def _present(indices: NDArray[np.intp]) -> list[int]:
    present: list[int] = indices[indices >= 0].tolist()
    return present
