"""A run's LoRA adapter, cut up so that each stage is sent only its own blocks'."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hecopipe.errors import InputError
from hecopipe.files import FileRef
from hecopipe.model.anatomy import Anatomy
from hecopipe.model.lora import KEY_PREFIX
from hecopipe.plan import Segment


class AdapterParts:
    def __init__(self, whole: Path, anatomy: Anatomy, folder: Path) -> None:
        self._whole, self._anatomy, self._folder = whole, anatomy, folder

    def of(self, segment: Segment) -> tuple[FileRef, Path]:
        try:
            tensors = load_file(self._whole)
        except SafetensorError as error:
            raise InputError(f"the run's adapter cannot be read: {error}") from None
        blocks, block_of = range(segment.start, segment.end), self._anatomy.block_of
        own = {k: v for k, v in tensors.items() if block_of(k.removeprefix(KEY_PREFIX)) in blocks}
        save_file(own, path := self._folder / f"adapter-{segment.start}-{segment.end}")
        return FileRef.of(path), path
