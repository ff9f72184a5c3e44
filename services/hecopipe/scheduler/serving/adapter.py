"""Splitting a run's LoRA adapter, so that each stage is sent only the tensors of its blocks."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hecopipe.core.errors import InputError
from hecopipe.model.lora import KEY_PREFIX
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Segment
from hecopipe.storage.files import FileRef


class AdapterParts:
    def __init__(self, whole: Path, structure: ModelStructure, folder: Path) -> None:
        self._whole, self._structure, self._folder = whole, structure, folder

    def of(self, segment: Segment) -> tuple[FileRef, Path]:
        blocks, block_of = range(segment.start, segment.end), self._structure.block_of
        try:
            with safe_open(self._whole, "pt") as file:
                keys = file.keys()
                held = (key for key in keys if block_of(key.removeprefix(KEY_PREFIX)) in blocks)
                own = {key: file.get_tensor(key) for key in held}
        except SafetensorError as error:
            raise InputError(f"the run's adapter cannot be read: {error}") from None
        save_file(own, path := self._folder / f"adapter-{segment.start}-{segment.end}")
        return FileRef.of(path), path
