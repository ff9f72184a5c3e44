"""Preparing a model for serving."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hecopipe.core.errors import InputError
from hecopipe.inference.text_processor import TextProcessor
from hecopipe.model.parity import can_batch, can_cache
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.serving.adapter import AdapterParts
from hecopipe.scheduler.state.totals import Totals
from hecopipe.scheduler.workloads import model_source
from hecopipe.scheduler.workloads.language_model import LanguageModel
from hecopipe.schema.plan import Plan
from hecopipe.schema.serve_spec import ServeSpec
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.model_files import AdapterRef, ModelRef, read_config

# A model this small is held in fp32: converting a weight takes longer than using it for one token.
_FP32_UP_TO_VALUES = 500_000_000
# The planner balances the stages as for a small training step.
_ROWS, _TOKENS = 4, 16


class Variant(NamedTuple):
    """The base model, whose number is 0, or one LoRA run of it."""

    number: int
    text_processor: TextProcessor
    adapter: AdapterParts | None


class ServedModel:
    """A checked base model with its variants. Build it and add to it on the compute thread."""

    def __init__(
        self, reference: ModelRef, asked: ServeSpec, store: FileStore, scratch: Path
    ) -> None:
        _check_uploaded(reference.files, store)
        self._store, self._scratch = store, scratch
        folder = model_source.settings_folder(reference, store, scratch)
        self.model = model = LanguageModel(reference.name, read_config(folder, reference.name))
        settings = asked.model_dump(exclude={"cache_tokens"})
        spec = TrainSpec(batch_size=_ROWS, microbatches=_ROWS, seq_len=_TOKENS, **settings)
        model.check_spec(spec)
        self.variants: dict[str, Variant] = {}  # by id
        self._text_processor = TextProcessor(folder, model.config)
        model.check_architecture()
        self.can_batch = can_batch(model.config, model.structure)
        self.is_cached = self.can_batch or can_cache(model.config, model.structure)
        model.inspect_files(model_source.complete(reference, folder), folder, scratch)
        is_small = model.weights.held(Plan.whole(model.blocks).segments) <= _FP32_UP_TO_VALUES
        self._narrower = model.narrower_forms(spec)
        if spec.frozen == "auto" and is_small:
            spec = spec.model_copy(update={"frozen": "fp32"})
        self.spec, self.cache_tokens = model.filled(spec), asked.cache_tokens

    def add_variant(self, model_id: str, tuning: AdapterRef | None) -> None:
        if model_id in self.variants:
            return
        if not tuning:
            self.variants[model_id] = Variant(0, self._text_processor, None)
            return
        _check_uploaded((tuning.adapter, *tuning.settings), self._store)
        model, scratch, processor = self.model, self._scratch / model_id, self._text_processor
        scratch.mkdir(exist_ok=True)
        if tuning.settings:
            own = ModelRef(model.reference.name, files=tuning.settings)
            folder = model_source.settings_folder(own, self._store, scratch)
            processor = TextProcessor(folder, model.config)
        whole = self._store.find(tuning.adapter)
        assert whole is not None
        parts = AdapterParts(whole, tuning.trained_tokens, model.structure, scratch)
        self.variants[model_id] = Variant(len(self.variants) + 1, processor, parts)

    def planning(self) -> Planning:
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        token_bytes = 2 * 4 * head_size * (getattr(config, "num_key_value_heads", None) or heads)
        cache_bytes = token_bytes * self.cache_tokens
        return Planning(
            self.model, self.spec, Totals(), cache_bytes=cache_bytes, narrower=self._narrower
        )


def _check_uploaded(files: Iterable[FileRef], store: FileStore) -> None:
    for file in (each for each in files if not store.find(each)):
        raise InputError(f"{file.name} has not been uploaded")
