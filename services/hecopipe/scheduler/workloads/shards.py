"""The data files for workers: one for each partition, and one for each held-out share."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from hecopipe.data.batches import Partitioning
from hecopipe.data.examples import Examples
from hecopipe.data.records import write_records
from hecopipe.gradcode.decoder import EvaluationScheme
from hecopipe.gradcode.messages import Shard
from hecopipe.gradcode.schemes import Scheme
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.storage.files import FileRef


class Shards:
    def __init__(self, workload: Workload, scheme: Scheme, folder: Path) -> None:
        """Write the files. A run of less than an epoch gets only the rows that it will use."""
        self.folder, self._scheme = folder, scheme
        self._evaluation_scheme = EvaluationScheme(scheme.n, scheme.s)
        folder.mkdir()
        partitioning = Partitioning.of(len(workload.train), workload.spec)
        self._train = [
            self._write(p, False, workload.train, partitioning.rows_until(p, workload.steps))
            for p in range(scheme.n)
        ]
        self._held_out = [
            self._write(p, True, workload.held_out, range(p, len(workload.held_out), scheme.n))
            for p in range(scheme.n)
        ]

    def of(self, rank: int) -> list[Shard]:
        train = (self._train[partition] for partition in self._scheme.holds(rank))
        return [*train, *(self._held_out[share] for share in self._evaluation_scheme.holds(rank))]

    def _write(self, number: int, is_held_out: bool, rows: Examples, used: Iterable[int]) -> Shard:
        path = self.folder / f"{'held-out' if is_held_out else 'train'}-{number}"
        write_records(path, ((index, rows.record(index)) for index in used))
        return Shard(number, is_held_out, FileRef.of(path))
