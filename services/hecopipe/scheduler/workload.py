"""A job's model and data, checked and ready. All that needs torch in the scheduler is here, so
that it is imported on the compute thread, and only once there is a job."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from pathlib import Path

from hecopipe.data.batches import steps_for_epochs
from hecopipe.data.rows import PackedRows, pack_text
from hecopipe.errors import InputError
from hecopipe.files import FileRef, FileStore
from hecopipe.model.config import context_length, parse_config
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.plan import Plan
from hecopipe.scheduler.job import Job
from hecopipe.spec import DEFAULT_SEQ_LEN, TrainSpec


class Workload:
    def __init__(self, job: Job, model_folder: Path, store: FileStore) -> None:
        """Needs the model's settings and tokenizer, and not yet its weights."""
        request = job.request
        self._name, self.model_folder = request.model.name, model_folder
        if not (model_folder / "config.json").exists():
            raise InputError(f"{self._name} has no config.json: is it a transformers model?")
        self.config_json = (model_folder / "config.json").read_text("utf-8-sig", "replace")
        self._config = parse_config(self.config_json)
        self.blocks: int = self._config.num_hidden_layers
        self._check_stages(request.spec)
        self.seq_len = self._choose_seq_len(request.spec)
        self._tokenizer = Tokenizer(model_folder, self._config.vocab_size)

        def rows(file: FileRef, token_file: str) -> PackedRows:
            path, encode = store.find(file), self._tokenizer.encode
            if path is None:
                raise InputError(f"{file.name} is no longer on the scheduler: submit it again")
            return pack_text(path, file.name, encode, self.seq_len, job.folder / token_file)

        self.train_rows = rows(request.data, "train.tokens")
        if request.eval_data:
            self.held_out_rows = rows(request.eval_data, "held-out.tokens")
        else:
            self.train_rows, self.held_out_rows = self.train_rows.hold_out(request.data.name)
        spec = request.spec
        self.steps = spec.steps or steps_for_epochs(
            len(self.train_rows), spec.batch_size, spec.epochs or 1
        )

    def check_architecture(self) -> None:
        from hecopipe.model.anatomy import count_weights
        from hecopipe.model.parity import checked_anatomy

        self._anatomy = checked_anatomy(self._config)
        self.weights = count_weights(self._config, self._anatomy)
        gc.collect()
        gc.freeze()  # later full collections would stall the links

    def export(self, spec: TrainSpec, plan: Plan, trained: Mapping[str, Path], out: Path) -> None:
        from hecopipe.model.export import export_adapter, export_model

        config, anatomy = self._config, self._anatomy
        export_model(self.model_folder, config, anatomy, spec, plan, trained, out / "model")
        self._tokenizer.save(out / "model")
        if not spec.full:
            export_adapter(self._name, config, anatomy, spec, trained, out / "adapter")

    def _check_stages(self, spec: TrainSpec) -> None:
        if (spec.wanted_stages or 1) > self.blocks:
            raise InputError(
                f"{spec.wanted_stages} stages are too many for {self._name}, which has "
                f"{self.blocks} blocks: use --stages {self.blocks} or fewer"
            )
        if spec.split and sum(spec.split) != self.blocks:
            raise InputError(
                f"--split adds up to {sum(spec.split)} blocks, but {self._name} has {self.blocks}"
            )

    def _choose_seq_len(self, spec: TrainSpec) -> int:
        context = context_length(self._config)
        if context and spec.seq_len and spec.seq_len > context:
            raise InputError(
                f"--seq-len {spec.seq_len} is longer than the context of {self._name}: "
                f"use {context} or less"
            )
        return spec.seq_len or min(DEFAULT_SEQ_LEN, context or DEFAULT_SEQ_LEN)
