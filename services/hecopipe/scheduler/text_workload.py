"""A causal language model, and text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file

from hecopipe.checkpoint.manifest import Part
from hecopipe.data.corpus import Corpus
from hecopipe.data.examples import TextExamples
from hecopipe.data.image_files import is_packed_images
from hecopipe.errors import InputError
from hecopipe.files import FileRef, FileStore
from hecopipe.model_files import ModelRef
from hecopipe.plan import Plan
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.language_model import LanguageModel
from hecopipe.scheduler.model_source import revision_of
from hecopipe.scheduler.workload import Workload
from hecopipe.spec import TrainSpec
from hecopipe.training.lessons import Lessons

if TYPE_CHECKING:
    from hecopipe.training.coded.learner import Learner
    from hecopipe.training.coded.master import Master


class TextWorkload(Workload):
    def __init__(
        self, job: Job, model_folder: Path, config_json: str, store: FileStore, token_cache: Path
    ) -> None:
        super().__init__(job, model_folder, config_json, store)
        request, self._scratch = job.request, job.folder
        self._base = ModelRef(self._name, revision_of(request.model, model_folder))
        self.model = LanguageModel(self._name, config_json)
        self.model.check_spec(request.spec)
        self._lessons = Lessons(
            model_folder, self.model.config, self._name, request.spec, token_cache
        )
        corpora = [self._read(file) for file in (request.data, request.eval_data) if file]
        remarks = (remark for each in corpora for remark in self._lessons.remarks(each))
        self.remarks = list(dict.fromkeys(remarks))  # both may be one file
        self._counts, self.mean_row = corpora[0].counts, corpora[0].mean_row
        if request.eval_data:
            self.train_rows, self.held_out_rows = (each.rows for each in corpora)
        else:
            self.train_rows, self.held_out_rows = corpora[0].hold_out()
            if corpora[0].counts.dialogues:
                self.remarks.append(
                    f"held out, and so not taught: {len(self.held_out_rows):,} of the "
                    f"{len(corpora[0].rows):,} rows. With --eval-data all are taught"
                )
        self.seq_len = max(each.longest_row for each in corpora)
        self.spec = request.spec.model_copy(update={"seq_len": self.seq_len})
        self.train, self.held_out = TextExamples(self.train_rows), TextExamples(self.held_out_rows)
        self._check_rows(request.data.name)

    def check_architecture(self) -> None:
        self.model.check_architecture()

    def study_weights(self) -> None:
        self.model.study_files(self.model_folder, self._scratch)
        self.spec = self.model.filled(self.spec)

    def load_learner(self, spec: TrainSpec) -> Learner:
        from hecopipe.training.coded.text import TextLearner

        folder, model = self.model_folder if spec.full else None, self.model
        return TextLearner(folder, model.config, model.anatomy, spec, torch.device("cpu"))

    def parts_for(self, plan: Plan, node: str, parts: Iterable[Part]) -> list[FileRef]:
        holds = partial(self.model.anatomy.holds, plan.segments_of(node))
        return [part.file for part in parts if any(map(holds, part.parameters))]

    def export_master(self, master: Master, out: Path) -> None:
        plan, path = Plan.whole(self.model.blocks), self._scratch / "trained.safetensors"
        save_file({name: each.detach().clone() for name, each in master.trained.items()}, path)
        self.export(plan, {plan.nodes[0]: path}, out)

    def export(self, plan: Plan, trained: Mapping[str, Path], out: Path) -> None:
        from hecopipe.model.export import add_end_tokens, export_adapter, export_model

        config, anatomy, spec = self.model.config, self.model.anatomy, self.spec
        export_model(self.model_folder, config, anatomy, spec, plan, trained, out / "model")
        self._lessons.tokenizer.save(out / "model", with_template=self._counts.uses_template)
        add_end_tokens(out / "model", config, self._counts.closing_tokens)
        if not spec.full:
            export_adapter(self._base, config, anatomy, spec, trained, out / "adapter")

    def _read(self, file: FileRef) -> Corpus:
        try:
            return self._lessons.read(self._path_of(file), file)
        except InputError:
            if not is_packed_images(file.name):
                raise
        raise InputError(
            f"{self._name} is a language model, and {file.name} is not text: give a text file, "
            "or an image classifier such as microsoft/resnet-18"
        )
