"""A model's weights as a file for each layer, so that a node is sent only its own."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedConfig

from hecopipe.model.structure import ModelStructure, skeleton
from hecopipe.schema.plan import Segment
from hecopipe.storage.files import FileRef
from hecopipe.storage.weight_files import StoredTensor, copy_tensors, stored_tensors


class LayerFiles:
    """Writes each layer's safetensors file into `folder` when it is first needed."""

    def __init__(
        self, base: Path, config: PreTrainedConfig, structure: ModelStructure, folder: Path
    ) -> None:
        self.folder, self._structure = folder, structure
        self._tensors: dict[str, list[StoredTensor]] = defaultdict(list)
        self._written: dict[str, FileRef] = {}
        self._writing = threading.Lock()
        # Names in a file need not be the modules': they may lack a prefix, or be older ones.
        list_name = re.escape(structure.blocks_path.split(".")[-1])
        in_block = re.compile(rf"(?:^|\.){list_name}\.(\d+)\.")
        outer = [name for name in skeleton(config).state_dict() if structure.block_of(name) is None]
        tensors = stored_tensors(base)
        is_known = any(in_block.search(each.name) for each in tensors)
        for tensor in tensors:
            if block := in_block.search(tensor.name):
                layer = f"block-{int(block[1]):03d}"
            else:
                layer = self._outer_layer(tensor.name, outer) if is_known else "all"
            self._tensors[layer].append(tensor)

    def of(self, segments: Sequence[Segment]) -> list[FileRef]:
        wanted = {"all", *(f"block-{b:03d}" for s in segments for b in range(s.start, s.end))}
        wanted |= {"embedding", "ends"} if any(each.embeds for each in segments) else set()
        wanted |= {"head", "ends"} if any(each.head for each in segments) else set()
        return [self._file(layer) for layer in sorted(wanted & self._tensors.keys())]

    def _outer_layer(self, stored: str, outer: Sequence[str]) -> str:
        names = [name for name in outer if f".{name}".endswith(f".{stored}")]
        in_embedding, in_head = (
            any(self._structure.holds([end], name) for name in names)
            for end in (Segment("", 0, 0, embeds=True), Segment("", 0, 0, head=True))
        )
        return "ends" if in_embedding == in_head else "embedding" if in_embedding else "head"

    def _file(self, layer: str) -> FileRef:
        with self._writing:
            if layer not in self._written:
                self.folder.mkdir(parents=True, exist_ok=True)
                path = self.folder / f"model-{layer}.safetensors"
                copy_tensors(self._tensors[layer], path)
                self._written[layer] = FileRef.of(path)
            return self._written[layer]
