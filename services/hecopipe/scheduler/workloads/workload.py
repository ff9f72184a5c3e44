"""The base class of workloads. Subclasses need torch, so they are imported only for a job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.core.errors import InputError
from hecopipe.data.batches import Partitioning, steps_for_epochs
from hecopipe.data.examples import Examples
from hecopipe.data.recipe import Recipe
from hecopipe.gradcode.messages import DatasetInfo
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.model_files import ModelRef

if TYPE_CHECKING:
    from hecopipe.training.coded.learner import Learner
    from hecopipe.training.updates.parameter_server import ParameterServer


class Workload(ABC):
    """A job's checked model and data. Build it on the compute thread; it needs no weights yet."""

    spec: TrainSpec  # with the defaults that depend on the model filled in
    train: Examples
    held_out: Examples
    seen_rows: int  # how many of `held_out` are trained on too

    def __init__(self, job: Job, model_folder: Path, store: FileStore) -> None:
        self._name, self.model_folder, self._store = job.request.model.name, model_folder, store
        self.recipe = Recipe()
        self.remarks: list[str] = []  # on the data, for the user

    @property
    def steps(self) -> int:
        spec, epochs = self.spec, self.spec.epochs or self.recipe.epochs
        return spec.steps or steps_for_epochs(len(self.train), spec.batch_size, epochs)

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
