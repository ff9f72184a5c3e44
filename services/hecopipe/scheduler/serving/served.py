"""Preparing a model for serving."""

from __future__ import annotations

from pathlib import Path

from hecopipe.inference.text_processor import TextProcessor
from hecopipe.model.parity import can_cache
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.serving.adapter import AdapterParts
from hecopipe.scheduler.state.totals import Totals
from hecopipe.scheduler.workloads import model_source
from hecopipe.scheduler.workloads.language_model import LanguageModel
from hecopipe.schema.plan import Plan
from hecopipe.schema.serve_spec import ServeSpec
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileStore
from hecopipe.storage.model_files import AdapterRef, ModelRef, read_config

# A model this small is held in fp32: converting a weight takes longer than using it for one token.
_FP32_UP_TO_VALUES = 500_000_000
# The planner balances the stages as for a small training step.
_ROWS, _TOKENS = 4, 16


class ServedModel:
    """A checked model with its adapter and tokenizer. Build it on the compute thread."""

    def __init__(
        self,
        reference: ModelRef,
        tuning: AdapterRef | None,
        asked: ServeSpec,
        store: FileStore,
        scratch: Path,
    ) -> None:
        folder = model_source.settings_folder(reference, store, scratch)
        self.model = model = LanguageModel(reference.name, read_config(folder, reference.name))
        settings = asked.model_dump(exclude={"cache_tokens"})
        spec = TrainSpec(batch_size=_ROWS, microbatches=_ROWS, seq_len=_TOKENS, **settings)
        model.check_spec(spec)
        tokenizer_folder = folder
        if tuning and tuning.settings:
            own = ModelRef(reference.name, files=tuning.settings)
            tokenizer_folder = model_source.settings_folder(own, store, scratch / "tuned")
        self.text_processor = TextProcessor(tokenizer_folder, model.config)
        model.check_architecture()
        whole = store.find(tuning.adapter) if tuning else None
        self.adapter = AdapterParts(whole, model.structure, scratch) if whole else None
        self.is_cached = can_cache(model.config, model.structure)
        model.inspect_files(model_source.complete(reference, folder), folder, scratch)
        is_small = model.weights.held(Plan.whole(model.blocks).segments) <= _FP32_UP_TO_VALUES
        self._narrower = model.narrower_forms(spec)
        if spec.frozen == "auto" and is_small:
            spec = spec.model_copy(update={"frozen": "fp32"})
        self.spec, self.cache_tokens = model.filled(spec), asked.cache_tokens

    def planning(self) -> Planning:
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        token_bytes = 2 * 4 * head_size * (getattr(config, "num_key_value_heads", None) or heads)
        cache_bytes = token_bytes * self.cache_tokens
        return Planning(
            self.model, self.spec, Totals(), cache_bytes=cache_bytes, narrower=self._narrower
        )
