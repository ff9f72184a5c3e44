"""A finished LoRA run as base model plus adapter, which is far less to upload than the merge."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from hecopipe.client.run_folder import RunRecord
from hecopipe.core.errors import InputError
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import SETTINGS_PATTERNS, AdapterRef, ModelRef, matching_files


@dataclass(frozen=True)
class Tuned:
    base: ModelRef
    tuning: AdapterRef
    paths: dict[FileRef, Path]  # of the tuning's files

    @classmethod
    def find(cls, run: Path) -> Tuned | None:
        """Return the parts of a finished LoRA run that identifies its base exactly, or None."""
        weights = run / "adapter/adapter_model.safetensors"
        try:
            record = RunRecord.read(run)
            if not (record and record.is_complete):
                return None
            config = json.loads((run / "adapter/adapter_config.json").read_bytes())
            if config.get("trainable_token_indices"):  # stages merge only the blocks' adapters
                return None
            files = record.request.model.files if record.request else ()
            base = ModelRef(config["base_model_name_or_path"], config["revision"] or "", files)
            settings = {FileRef.of(p): p for p in matching_files(run / "model", SETTINGS_PATTERNS)}
            adapter = FileRef.of(weights)
        except (InputError, OSError, ValueError, KeyError, TypeError):
            return None
        if not (settings and (base.files or base.revision)):
            return None
        return cls(base, AdapterRef(adapter, tuple(settings)), settings | {adapter: weights})
