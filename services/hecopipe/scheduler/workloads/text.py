"""The workload of a causal language model and text."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from hecopipe.checkpoint.manifest import Part
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import InputError
from hecopipe.data import new_rows
from hecopipe.data.builder import DatasetBuilder
from hecopipe.data.corpus import Corpus
from hecopipe.data.examples import TextExamples
from hecopipe.data.image_files import is_packed_images
from hecopipe.data.overlap import count_seen
from hecopipe.data.recipe import Recipe, choose_recipe, for_added_rows
from hecopipe.data.rows import TokenDataset, sample_evenly
from hecopipe.model import merging
from hecopipe.model.adapter_import import import_adapter
from hecopipe.model.config import end_tokens
from hecopipe.model.config_files import add_end_tokens, write_config
from hecopipe.model.cut import CutModel
from hecopipe.model.executor import StageExecutor
from hecopipe.model.lora import adapter_skeleton
from hecopipe.model.stored_changes import find_changes
from hecopipe.model.token_rows import find_untrained
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.workloads.language_model import LanguageModel
from hecopipe.scheduler.workloads.model_source import settings_folder
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.plan import Plan
from hecopipe.schema.request import ROWS_FILE, SAMPLES_FILE
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.weight_files import tensors_in
from hecopipe.training.coded.learner import Learner
from hecopipe.training.coded.text import TextLearner
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.parameter_server import ParameterServer

# A few held-out rows are often taught too, since files have duplicates.
_MAX_SEEN_SHARE = 0.1


class TextWorkload(Workload):
    def __init__(
        self, job: Job, model_folder: Path, config_json: str, store: FileStore, token_cache: Path
    ) -> None:
        super().__init__(job, model_folder, store)
        request, spec, self._scratch = job.request, job.request.spec, job.folder
        if start_rank := self.start.rank:
            if spec.full or (spec.lora_rank or start_rank) != start_rank:
                raise InputError(f"the adapter to go on with needs --lora-rank {start_rank}")
            spec = spec.model_copy(update={"lora_rank": start_rank})
        self._defers_merge, self._totals = request.defers_merge, job.totals
        self.model = model = LanguageModel(self._name, config_json)
        model.check_spec(spec)
        self._builder = DatasetBuilder(model_folder, model.config, self._name, spec, token_cache)
        corpus = self._read(request.data)
        self._counts, self.mean_row = corpus.counts, corpus.mean_row
        as_chats = self._counts.uses_template
        others = [self._read(request.eval_data, as_chats)] if request.eval_data else []
        remarks = (remark for each in (corpus, *others) for remark in self._builder.remarks(each))
        self.remarks = list(dict.fromkeys(remarks))  # both may be one file
        self._has_recipe = job.totals.recipe is not None
        new = self._new_rows(corpus)
        self.recipe = job.totals.recipe or self._choose_recipe(spec, corpus, len(new))
        self.train_rows, self.held_out_rows = self._split(corpus, *others)
        self._taught_rows = self.train_rows
        if (repeats := self.recipe.new_row_repeats) > 1:
            self.train_rows = new_rows.with_repeats(self.train_rows, new, repeats)
        self.train, self.held_out = TextExamples(self.train_rows), TextExamples(self.held_out_rows)
        self.seen_rows = count_seen(self.held_out_rows, self.train_rows)
        self.seq_len = max(each.longest_row for each in (corpus, *others))
        lr = spec.peak_lr * (self.recipe.rate_factor if spec.lr is None else 1)
        self.spec = spec.model_copy(update={"seq_len": self.seq_len, "lr": lr})
        if repeats > 1:
            self.remarks.append(
                f"{len(new):,} of the {len(corpus.rows):,} rows are new to the adapter, and fill "
                f"half of each batch, for {self.steps:,} steps"
            )
        elif self.recipe.epochs > 1 and not (self.spec.steps or self.spec.epochs):
            self.remarks.append(
                f"so little data is learned by repeating it: {self.recipe.epochs:.0f} passes, in "
                f"{self.steps:,} steps at --lr {lr:.2g}. --steps or --epochs sets another length"
            )
        self._check_rows(request.data.name)

    @property
    def keeps_best(self) -> bool:
        return not self.spec.keep_last and self.seen_rows <= _MAX_SEEN_SHARE * len(self.held_out)

    def check_architecture(self) -> None:
        self.model.check_architecture()

    def inspect_weights(self, reference: ModelRef) -> None:
        super().inspect_weights(reference)
        model, tokens = self.model, self.spec.trained_tokens
        model.inspect_files(reference, self.model_folder, self._scratch)
        if not self._has_recipe:
            if not (self.spec.full or tokens):
                added = self._counts.added_tokens
                tokens = find_untrained(self.model_folder, model.config, model.structure, added)
            tokens = tuple(dict.fromkeys((*self.start.trained_tokens, *tokens)))
            self.recipe = replace(self.recipe, trained_tokens=tokens)
            if tokens:
                named = ", ".join(self._builder.tokenizer.decode([each]) for each in tokens[:5])
                self.remarks.append(
                    f"the embeddings of {named} are trained too, beside the adapter"
                )
        changes = {
            "trained_tokens": self.recipe.trained_tokens,
            "trains_experts": self.recipe.trains_experts and self.spec.trains_experts,
        }
        self.spec = model.filled(self.spec.model_copy(update=changes), self._totals.frozen)
        if not self.spec.full:  # now, and not after the training
            find_changes(self.model_folder, model.config, model.structure, self.spec)

    def use_frozen(self, form: str, note: Callable[[str], None]) -> None:
        """Take the form of frozen weights that the planner has found room for."""
        if form != self.spec.frozen:
            note(f"the frozen weights do not fit in {self.spec.frozen}, so are kept in {form}")
            self.spec = self.spec.model_copy(update={"frozen": form})

    def write_start(self, checkpoint: str, store: CheckpointStore) -> tuple[Part, ...]:
        if not self.start.adapter:
            return ()
        model, path = self.model, self._path_of(self.start.adapter)
        tensors = import_adapter(self.model_folder, model.config, model.structure, self.spec, path)
        return Snapshot(checkpoint, tensors, model.structure.layer_of).write(store)

    def load_learner(self, spec: TrainSpec) -> Learner:
        config, structure, cpu = self.model.config, self.model.structure, torch.device("cpu")
        if spec.full:
            whole = self.model_folder, config, structure, Plan.whole(structure.blocks).segments
            return TextLearner(StageExecutor.load(*whole, spec, cpu))
        adapters = CutModel(adapter_skeleton(config, structure, spec), structure)
        return TextLearner(StageExecutor(adapters, spec, cpu))

    def parts_for(self, plan: Plan, node: str, parts: Iterable[Part]) -> list[FileRef]:
        holds = partial(self.model.structure.holds, plan.segments_of(node))
        return [part.file for part in parts if any(map(holds, part.parameters))]

    def export_parameter_server(self, server: ParameterServer, out: Path) -> None:
        path = self._scratch / "trained.safetensors"
        save_file({name: each.detach().clone() for name, each in server.trained.items()}, path)
        self.export_file(path, out)

    def export_file(self, trained: Path, out: Path) -> None:
        """Export the model, given one file with all of its trained tensors, or with none."""
        plan = Plan.whole(self.model.blocks)
        self.export(plan, {plan.nodes[0]: trained} if tensors_in(trained) else {}, out)

    def export(self, plan: Plan, trained: Mapping[str, Path], out: Path) -> None:
        from hecopipe.model.export import export_adapter, export_model

        model, spec, merged = self.model, self.spec, out / "model"
        shutil.rmtree(model.layers.folder, ignore_errors=True)  # which makes room for the result
        widens, parts = True, (model.config, model.structure)
        if spec.full:
            export_model(self.model_folder, *parts, plan, trained, merged)
        else:
            adapter = out / "adapter"
            merge = export_adapter(
                self.model_folder, self.reference, *parts, spec, trained, adapter
            )
            widens = merge.widens
            if self._defers_merge:
                merging.write_plan(merge, out)
            else:
                merging.write_merged(merge, self.model_folder, adapter, merged)
        write_config(self.model_folder, model.config, merged, widens=widens)
        self._save_tokenizer(merged)
        if prompts := self._counts.prompts:
            (out / SAMPLES_FILE).write_text(json.dumps(list(map(asdict, prompts))))
        is_by_heart = self._counts.dialogues or not self.recipe.holds_out
        if is_by_heart and not spec.full and len(self._taught_rows) <= new_rows.MAX_ROWS:
            (out / ROWS_FILE).write_bytes(b"".join(sorted(new_rows.digests(self._taught_rows))))

    def _save_tokenizer(self, folder: Path) -> None:
        """Save it with the template and the end tokens that this data or an earlier run's used."""
        uses_template, ends = self._counts.uses_template, [*self._counts.closing_tokens]
        if files := self.start.settings:
            earlier = settings_folder(
                ModelRef("", files=files), self._store, self._scratch / "start"
            )
            uses_template |= Tokenizer(earlier, 2**31).has_template
            ends += end_tokens(earlier)
        self._builder.tokenizer.save(folder, with_template=uses_template)
        add_end_tokens(folder, tuple(dict.fromkeys(ends)))

    def _new_rows(self, corpus: Corpus) -> list[int]:
        """Return the rows that the job's adapter was not taught, if it is known which those are."""
        if not (known := self.start.taught_rows) or len(corpus.rows) > new_rows.MAX_ROWS:
            return []
        return new_rows.find_new(corpus.rows, self._path_of(known).read_bytes())

    def _choose_recipe(self, spec: TrainSpec, corpus: Corpus, new: int) -> Recipe:
        recipe = choose_recipe(
            spec,
            rows=len(corpus.rows),
            taught_tokens=corpus.target_tokens,
            has_dialogues=bool(self._counts.dialogues),
            width=self.model.config.get_text_config().hidden_size,
        )
        if earlier := self.start.earlier:
            factor = earlier.lr / spec.peak_lr if earlier.lr and spec.lr is None else 1.0
            return replace(recipe, holds_out=earlier.holds_out, rate_factor=factor)
        if spec.steps or spec.epochs or recipe.holds_out:
            return recipe
        return for_added_rows(
            recipe, rows=len(corpus.rows), new_rows=new, batch_size=spec.batch_size
        )

    def _split(
        self, corpus: Corpus, evaluated: Corpus | None = None
    ) -> tuple[TokenDataset, TokenDataset]:
        """Return the rows to train on, and the rows to measure the loss on."""
        if evaluated:
            return corpus.rows, evaluated.rows
        if not self.recipe.holds_out:
            self.remarks.append(
                "every row is taught, and none is held out. For a loss on unseen rows, give "
                "--eval-data"
            )
            return corpus.rows, sample_evenly(corpus.rows, corpus.mean_row)
        train, held_out = corpus.hold_out()
        self.remarks.append(
            f"held out, and so not taught: {len(held_out):,} of the {len(corpus.rows):,} rows. "
            "With --eval-data all are taught"
        )
        return train, held_out

    def _read(self, file: FileRef, as_chats: bool = False) -> Corpus:
        try:
            return self._builder.read(self._path_of(file), file, as_chats=as_chats)
        except InputError:
            if not is_packed_images(file.name):
                raise
        raise InputError(
            f"{self._name} is a language model, and {file.name} is not text: give a text file, "
            "or an image classifier such as microsoft/resnet-18"
        )
