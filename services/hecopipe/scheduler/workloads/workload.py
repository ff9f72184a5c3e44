"""A job's model and data, checked and ready. Each kind needs torch, so the scheduler imports it on
its compute thread, and only once there is a job."""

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

if TYPE_CHECKING:
    from hecopipe.training.coded.learner import Learner
    from hecopipe.training.updates.parameter_server import ParameterServer


class Workload(ABC):
    # With the defaults that depend on the model filled in.
    spec: TrainSpec
    train: Examples
    held_out: Examples
    seen_rows: int  # how many of `held_out` are trained on too

    def __init__(self, job: Job, model_folder: Path, config_json: str, store: FileStore) -> None:
        """Needs the model's settings, and not yet its weights."""
        self._name, self.model_folder = job.request.model.name, model_folder
        self.config_json, self._store = config_json, store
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

    @abstractmethod
    def check_architecture(self) -> None: ...

    def study_weights(self) -> None:  # noqa: B027
        """Once they are here."""

    @abstractmethod
    def load_learner(self, spec: TrainSpec) -> Learner:
        """On the processor, with what a worker would train."""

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
