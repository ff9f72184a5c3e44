"""All that a coded job settles before it takes on workers."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hecopipe.gradcode.schemes import Scheme, make_scheme
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.shards import Shards
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.spec import MIN_NORMALISED_ROWS, TrainSpec
from hecopipe.storage.model_files import ModelRef

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import ParameterServer

_NAMED_CLASSES = 5


@dataclass(frozen=True)
class CodedSetup:
    model: ModelRef
    spec: TrainSpec
    workload: Workload
    scheme: Scheme
    shards: Shards
    server: ParameterServer


def prepare_setup(job: Job, workload: Workload, model: ModelRef) -> CodedSetup:
    """For the compute thread."""
    from hecopipe.training.updates.parameter_server import ParameterServer

    spec = workload.spec
    filled = {"scheme": spec.scheme_name, "stragglers": spec.straggler_count}
    spec = spec.model_copy(update=filled | ({"codec": "fp32"} if spec.must_be_lossless else {}))
    scheme = make_scheme(spec.scheme_name, spec.workers or 1, spec.straggler_count, spec.copies)
    server = ParameterServer(workload.load_learner(spec), spec)
    gc.collect()  # the frozen weights, which the gates on the blocks keep in a cycle
    shards = Shards(workload, scheme, job.folder / "shards")
    return CodedSetup(model, spec, workload, scheme, shards, server)


def remarks(setup: CodedSetup) -> Iterator[str]:
    """What the user may not expect."""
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
            "some partitions have a row more in each step, and will often be late; "
            f"--batch-size {spec.batch_size + -spec.batch_size % n} divides evenly"
        )
    least_rows = MIN_NORMALISED_ROWS * n * (spec.microbatches or 1)
    if len(setup.server.statistics) and spec.batch_size < least_rows:
        yield (
            f"a pass of under {MIN_NORMALISED_ROWS} images leaves batch norm's statistics as "
            f"they are; with --batch-size {least_rows} or more they are learnt"
        )
