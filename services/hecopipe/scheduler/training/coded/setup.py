"""Preparing a job that runs on workers, before it has any."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hecopipe.gradcode.decoder import EvaluationScheme
from hecopipe.gradcode.schemes import make_scheme
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.shards import Shards
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.spec import MIN_NORMALISED_ROWS, TrainSpec

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import ParameterServer

_NAMED_CLASSES = 5


class WorkerSetup:
    """The resolved spec and the parameter server of a job that runs on workers."""

    server: ParameterServer

    def __init__(self, workload: Workload, spec: TrainSpec) -> None:
        self.workload, self.spec = workload, spec
        gc.collect()  # frees the frozen weights, which the gates on the blocks keep in a cycle
        # Workers that are pipelines spend half of the tolerance between their stages.
        halved = spec.model_copy(update={"tolerance": spec.tolerated_nats / 2})
        self.tolerance_share = halved if spec.has_pipelined_workers and spec.adapts else spec

    def remarks(self) -> Iterator[str]:
        """Yield notes on the data, and on options whose effect may surprise the user."""
        return iter(())


class CodedSetup(WorkerSetup):
    """Adds a coded job's scheme, and the data shards for workers that are single nodes."""

    def __init__(self, job: Job, workload: Workload) -> None:
        """Load the weights and write the shards. Call this on the compute thread."""
        from hecopipe.training.updates.parameter_server import ParameterServer

        spec = workload.spec
        filled = {"scheme": spec.scheme_name, "stragglers": spec.straggler_count}
        codec = "fp32" if spec.must_be_lossless else spec.codec
        spec = spec.model_copy(update=filled | {"codec": codec})
        workers = spec.workers or 1
        self.scheme = make_scheme(spec.scheme_name, workers, spec.straggler_count, spec.copies)
        self.evaluation_scheme = EvaluationScheme(self.scheme.n, self.scheme.s)
        self.server = ParameterServer(workload.load_learner(spec), spec)
        super().__init__(workload, spec)
        folder = job.folder / "shards"
        self.shards = None if spec.has_pipelined_workers else Shards(workload, self.scheme, folder)

    def remarks(self) -> Iterator[str]:
        return _remarks(self)


def _remarks(setup: CodedSetup) -> Iterator[str]:
    spec, workload, n = setup.spec, setup.workload, setup.scheme.n
    if labels := workload.dataset.labels:
        named = ", ".join(labels[:_NAMED_CLASSES]) + ", ..." * (len(labels) > _NAMED_CLASSES)
        yield (
            f"{len(workload.train):,} images to train on and {len(workload.held_out):,} held out, "
            f"in {len(labels):,} classes: {named}"
        )
    if spec.scheme == "dgd" and workload.spec.stragglers:
        yield "dgd waits for every worker, whatever --stragglers says"
    if spec.batch_size % n and setup.scheme.s:
        yield (
            "some partitions get one more row than the others in each step, so will often be late; "
            f"--batch-size {spec.batch_size + -spec.batch_size % n} divides evenly"
        )
    min_rows = MIN_NORMALISED_ROWS * n * (spec.microbatches or 1)
    if len(setup.server.statistics) and spec.batch_size < min_rows:
        yield (
            f"batch norm's statistics are not updated by a pass of under {MIN_NORMALISED_ROWS} "
            f"images; use --batch-size {min_rows} or more to update them"
        )
