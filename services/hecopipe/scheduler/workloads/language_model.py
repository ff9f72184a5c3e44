"""What the scheduler knows of a language model without loading it. Use it on the compute thread."""

from __future__ import annotations

import gc
import json
from functools import lru_cache
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.model.config import parse_config
from hecopipe.model.layers import LayerFiles
from hecopipe.model.parity import can_slice, checked_structure
from hecopipe.model.structure import ModelStructure, count_weights
from hecopipe.schema.plan import FROZEN_BYTES, Weights
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.weight_files import stored_form

_FORMS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


class LanguageModel:
    def __init__(self, name: str, config_json: str) -> None:
        self.name, self.config_json, self.config = name, config_json, parse_config(config_json)
        self.blocks: int = self.config.get_text_config().num_hidden_layers
        self._form = _FORMS.get(
            str(self.config.dtype or self.config.get_text_config().dtype), "fp32"
        )
        self.is_quantized = json.loads(config_json).get("quantization_config") is not None

    def check_spec(self, spec: TrainSpec) -> None:
        if self.is_quantized and (spec.full or spec.frozen not in ("auto", "int4")):
            flag = "--full" if spec.full else f"--frozen {spec.frozen}"
            raise InputError(
                f"{self.name} is stored in 4 bits: leave out {flag}, or use its unquantized release"
            )
        if spec.image_size:
            raise InputError("--image-size is for image classifiers: leave it out")
        if (spec.wanted_stages or 1) > self.blocks:
            raise InputError(
                f"{spec.wanted_stages} stages are too many for {self.name}, which has "
                f"{self.blocks} blocks: use --stages {self.blocks} or fewer"
            )
        if spec.split and sum(spec.split) != self.blocks:
            raise InputError(
                f"--split adds up to {sum(spec.split)} blocks, but {self.name} has {self.blocks}"
            )

    def check_architecture(self) -> None:
        self.structure, self.weights, self.can_slice = _checked(self.config_json)

    def inspect_files(self, reference: ModelRef, folder: Path, scratch: Path) -> None:
        """Read the weights' stored dtype, which until now was taken from config.json."""
        self.reference, self.folder, self._form = reference, folder, stored_form(folder)
        self.layers = LayerFiles(folder, self.config, self.structure, scratch / "layers")

    def filled(self, spec: TrainSpec, narrowed: str = "") -> TrainSpec:
        """Return the spec with `--frozen auto` resolved: as `narrowed` earlier, or as stored."""
        if self.is_quantized:
            return spec.model_copy(update={"frozen": "int4"})
        if spec.frozen != "auto":
            return spec
        return spec.model_copy(update={"frozen": "fp32" if spec.full else narrowed or self._form})

    def narrower_forms(self, spec: TrainSpec) -> list[str]:
        """Return the forms, widest first, that `--frozen auto` tries where memory is short."""
        if spec.frozen != "auto" or spec.full or spec.workers or self.is_quantized:
            return []
        return ["bf16" if self._form == "fp32" else self._form, "int8", "int4"]

    def frozen_bytes(self, frozen: str) -> tuple[float, float]:
        """Return the bytes of a frozen weight in a block, and in the embedding or the head."""
        in_ends = self._form if self.is_quantized else "int8" if frozen == "int4" else frozen
        return FROZEN_BYTES[frozen], FROZEN_BYTES[in_ends]


@lru_cache(maxsize=8)
def _checked(config_json: str) -> tuple[ModelStructure, Weights, bool]:
    config = parse_config(config_json)
    structure = checked_structure(config)
    is_sliceable = can_slice(config, structure)
    gc.collect()
    gc.freeze()  # later full collections would stall the links
    return structure, count_weights(config, structure), is_sliceable
