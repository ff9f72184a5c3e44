"""The base class of workloads. Subclasses need torch, so they are imported only for a job."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.checkpoint.manifest import Part
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import InputError
from hecopipe.data.batches import Partitioning, steps_for_epochs
from hecopipe.data.examples import Examples
from hecopipe.data.recipe import Recipe
from hecopipe.gradcode.messages import DatasetInfo
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.request import Start
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.model_files import ModelRef

if TYPE_CHECKING:
    from hecopipe.training.coded.learner import Learner
    from hecopipe.training.updates.parameter_server import ParameterServer

_MIN_WATCHED_EPOCHS, _MIN_STEPS_BETWEEN = 2, 10
_MAX_EVALUATIONS, _EVALUATION_SHARE = 10, 0.1


class Workload(ABC):
    """A job's checked model and data. Build it on the compute thread; it needs no weights yet."""

    spec: TrainSpec  # with the defaults that depend on the model filled in
    train: Examples
    held_out: Examples
    seen_rows: int  # how many of `held_out` are trained on too

    def __init__(self, job: Job, model_folder: Path, store: FileStore) -> None:
        self._name, self.model_folder, self._store = job.request.model.name, model_folder, store
        self.recipe, self.start = Recipe(), job.request.start or Start()
        self.remarks: list[str] = []  # on the data, for the user

    @property
    def steps(self) -> int:
        spec, epochs = self.spec, self.spec.epochs or self.recipe.epochs
        return spec.steps or steps_for_epochs(len(self.train), spec.batch_size, epochs)

    @property
    def keeps_best(self) -> bool:
        """Whether the weights with the lowest held-out loss are exported, and not the last."""
        return False

    @property
    def eval_every(self) -> int:
        """Rows that are taught several times may be overfitted, which evaluations then show."""
        spec, rows = self.spec, len(self.train)
        is_repeated = self.steps * spec.batch_size >= _MIN_WATCHED_EPOCHS * rows
        if spec.eval_every or not (self.keeps_best and is_repeated):
            return spec.eval_every or self.steps
        # A batch takes about a third as long to evaluate as to train on.
        affordable = math.ceil(len(self.held_out) / spec.batch_size / 3 / _EVALUATION_SHARE)
        return max(math.ceil(self.steps / _MAX_EVALUATIONS), affordable, _MIN_STEPS_BETWEEN)

    @property
    def dataset(self) -> DatasetInfo:
        return DatasetInfo(len(self.train))

    def tokens_in(self, step: int) -> int:
        """Return how many tokens, or images, a step trains on."""
        return sum(map(self.train.targets, Partitioning.of(len(self.train), self.spec).batch(step)))

    def check_architecture(self) -> None:  # noqa: B027
        """Check that the model can be cut into stages, if it is of a kind that is ever cut."""

    def inspect_weights(self, reference: ModelRef) -> None:
        """Note the model's files once all are downloaded, and fill in what depends on them."""
        self.reference = reference

    def write_start(self, checkpoint: str, store: CheckpointStore) -> tuple[Part, ...]:
        """Write the weights that the job starts from, if they are not the model's own."""
        return ()

    @abstractmethod
    def load_learner(self, spec: TrainSpec) -> Learner:
        """Load the model on the CPU, with the same trainable weights as a worker has."""

    @abstractmethod
    def export_parameter_server(self, server: ParameterServer, out: Path) -> None: ...

    def _path_of(self, file: FileRef) -> Path:
        if path := self._store.find(file):
            return path
        raise InputError(f"{file.name} is no longer on the scheduler: submit it again")

    def _check_rows(self, name: str) -> None:
        rows = len(self.train)
        if rows < (self.spec.workers or 0):
            way_out = "add data" if self.dataset.labels else "lower --seq-len, or add data"
            raise InputError(
                f"{name} has {rows} row{'s' * (rows != 1)} to train on, fewer than the workers: "
                f"use --workers {rows}, or {way_out}"
            )
