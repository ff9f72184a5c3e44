"""A model's weights as a file for each layer, so that a node is sent only its own."""

from __future__ import annotations

import gc
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hecopipe.core import machine
from hecopipe.model.loading import load_segments
from hecopipe.model.quantization import FLOATS
from hecopipe.model.quantized_files import QuantizedFiles, save_quantized
from hecopipe.model.structure import ModelStructure, skeleton
from hecopipe.schema.plan import Segment
from hecopipe.storage.files import FileRef
from hecopipe.storage.weight_files import StoredTensor, stored_tensors, write_tensors

_EMBEDDING, _HEAD = Segment("", 0, 0, embeds=True), Segment("", 0, 0, head=True)


class LayerFiles:
    """Writes each layer's safetensors file into `folder` when it is first needed."""

    def __init__(
        self, base: Path, config: PreTrainedConfig, structure: ModelStructure, folder: Path
    ) -> None:
        self.folder, self._base, self._config, self._structure = folder, base, config, structure
        self._tensors: dict[str, list[StoredTensor]] = defaultdict(list)
        self._written: dict[str, FileRef] = {}
        self._writing = threading.Lock()
        self._is_quantized = bool(QuantizedFiles(base))
        # Names in a file need not be the modules': they may lack a prefix, or be older ones.
        list_name = re.escape(structure.blocks_path.split(".")[-1])
        in_block = re.compile(rf"(?:^|\.){list_name}\.(\d+)\.")
        self._outer = [n for n in skeleton(config).state_dict() if structure.block_of(n) is None]
        tensors = [each for each in stored_tensors(base) if structure.is_text(each.name)]
        is_known = any(in_block.search(each.name) for each in tensors)
        for tensor in tensors:
            if block := in_block.search(tensor.name):
                layer = f"block-{int(block[1]):03d}"
            else:
                layer = self._outer_layer(tensor.name) if is_known else "all"
            self._tensors[layer].append(tensor)

    def of(self, segments: Sequence[Segment], frozen: str = "fp32") -> list[FileRef]:
        """Return the segments' files. For 8 or 4 bits they hold the weights already quantized."""
        wanted = {f"block-{b:03d}" for s in segments for b in range(s.start, s.end)}
        wanted |= {"embedding", "ends"} if any(each.embeds for each in segments) else set()
        wanted |= {"head", "ends"} if any(each.head for each in segments) else set()
        if frozen in FLOATS or self._is_quantized:
            return [self._file(layer) for layer in sorted({"all", *wanted} & self._tensors.keys())]
        return [self._file(layer, frozen) for layer in sorted(wanted)]

    def _outer_layer(self, stored: str) -> str:
        weight = re.sub(r"(?<=\.weight)\..*", "", stored)  # of which this may be the 4-bit scales
        ending = "." + ".".join(weight.split(".")[-2:])
        return self._end_of([name for name in self._outer if f".{name}".endswith(ending)])

    def _end_of(self, names: Sequence[str]) -> str:
        in_embedding, in_head = (
            any(self._structure.holds([end], name) for name in names) for end in (_EMBEDDING, _HEAD)
        )
        return "ends" if in_embedding == in_head else "embedding" if in_embedding else "head"

    def _file(self, layer: str, frozen: str = "") -> FileRef:
        path = self.folder / f"model-{layer}{f'-{frozen}' if frozen else ''}.safetensors"
        with self._writing:
            if path.name not in self._written:
                self.folder.mkdir(parents=True, exist_ok=True)
                if frozen:
                    save_quantized(self._quantized(layer, frozen), path)
                    gc.collect()
                    machine.trim_heap()
                else:
                    write_tensors(self._tensors[layer], path)
                self._written[path.name] = FileRef.of(path)
            return self._written[path.name]

    def _quantized(self, layer: str, frozen: str) -> dict[str, torch.Tensor]:
        structure = self._structure
        if is_block := layer.startswith("block-"):
            segment = Segment("", block := int(layer.removeprefix("block-")), block + 1)
        elif any(self._end_of([name]) == layer for name in self._outer):
            segment = _HEAD if layer == "head" else _EMBEDDING
        else:
            return {}
        cpu = torch.device("cpu")
        model = load_segments(self._base, self._config, structure, [segment], cpu, frozen)
        return {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name not in structure.aliases and (is_block or self._end_of([name]) == layer)
        }
