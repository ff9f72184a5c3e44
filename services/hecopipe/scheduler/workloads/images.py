"""The workload of an image classifier and labelled images."""

from __future__ import annotations

from pathlib import Path

import torch

from hecopipe.core.errors import InputError, describe
from hecopipe.data.images import ImageSet
from hecopipe.data.overlap import count_repeated
from hecopipe.gradcode.messages import DatasetInfo
from hecopipe.model import classifier
from hecopipe.model.config import parse_any_config
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.spec import DEFAULT_IMAGE_LR, TrainSpec
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.training.coded.images import ImageLearner
from hecopipe.training.updates.parameter_server import ParameterServer


class ImageWorkload(Workload):
    def __init__(self, job: Job, model_folder: Path, config_json: str, store: FileStore) -> None:
        super().__init__(job, model_folder, store)
        request, spec = job.request, job.request.spec
        self._check_spec(spec)
        lr = DEFAULT_IMAGE_LR if spec.lr is None else spec.lr
        self.spec = spec.model_copy(update={"full": True, "lr": lr})
        config = parse_any_config(config_json)
        self._processor = classifier.choose_processor(model_folder, config, spec.image_size)
        self._side = classifier.side_of(self._processor)

        def read(file: FileRef, scratch: str) -> ImageSet:
            return ImageSet(self._path_of(file), file.name, self._side, job.folder / scratch)

        images = read(request.data, "train.images")
        images.labels = self._labels = classifier.classes_for(config, images.labels)
        self.train, held_out = images.split(holds_out=not request.eval_data)
        if request.eval_data:
            held_out = read(request.eval_data, "held-out.images").all_held_out(images)
        assert held_out is not None
        self.held_out = held_out
        records = (map(each.record, range(len(each))) for each in (held_out, self.train))
        self.seen_rows = count_repeated(*records)
        self._check_rows(request.data.name)

    @property
    def dataset(self) -> DatasetInfo:
        return DatasetInfo(len(self.train), tuple(self._labels), self._processor.to_json_string())

    def load_learner(self, spec: TrainSpec) -> ImageLearner:
        model = classifier.load_classifier(self.model_folder, self._labels, spec.seed)
        self._learner = ImageLearner(model, self._processor, spec, torch.device("cpu"))
        try:
            self._learner.evaluate([self.train.record(0)], lambda: True)
        except Exception as error:
            way_out = ": leave out --image-size" if spec.image_size else ""
            raise InputError(
                f"{self._name} does not take images of {self._side} pixels "
                f"({describe(error)}){way_out}"
            ) from error
        return self._learner

    def export_parameter_server(self, server: ParameterServer, out: Path) -> None:
        model = self._learner.model  # the parameter server trains this model's tensors in place
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model.save_pretrained(out / "model", state_dict=tensors)
        self._processor.save_pretrained(out / "model")

    def _check_spec(self, spec: TrainSpec) -> None:
        if spec.recompute or spec.frozen != "auto" or spec.names_columns:
            flags = "--frozen, --recompute and the --*-column flags"
            raise InputError(f"{flags} are for language models")
        if not spec.workers or spec.has_pipelined_workers:
            raise InputError(
                f"{self._name} is an image classifier, which is not split into stages: "
                "use --workers N alone"
            )
        for name in ("lora_rank", "lora_dropout", "seq_len", "local_steps"):
            if getattr(spec, name):
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is for language models: leave it out")
