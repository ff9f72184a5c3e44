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
    rank: int

    @classmethod
    def find(cls, name: Path | str) -> Tuned | None:
        """Return the parts of a finished LoRA run that identifies its base exactly, or None."""
        run = Path(name).expanduser()
        weights = run / "adapter/adapter_model.safetensors"
        try:
            record = RunRecord.read(run)
            if not (record and record.has_results):
                return None
            config = json.loads((run / "adapter/adapter_config.json").read_bytes())
            tokens = next(iter((config.get("trainable_token_indices") or {}).values()), ())
            files = record.request.model.files if record.request else ()
            base = ModelRef(config["base_model_name_or_path"], config["revision"] or "", files)
            settings = {FileRef.of(p): p for p in matching_files(run / "model", SETTINGS_PATTERNS)}
            adapter, rank = FileRef.of(weights), int(config["r"])
            tuning = AdapterRef(adapter, tuple(settings), tuple(map(int, tokens)))
        except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        if not (settings and (base.files or base.revision)):
            return None
        return cls(base, tuning, settings | {adapter: weights}, rank)

    def base_paths(self) -> dict[FileRef, Path] | None:
        """Return the files of a base that is a folder, or None if it is gone or has changed."""
        paths = {file: Path(self.base.name, file.name) for file in self.base.files}
        return paths if all(file.matches(path) for file, path in paths.items()) else None
