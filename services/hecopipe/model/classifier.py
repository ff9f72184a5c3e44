"""Image classifiers from transformers: their settings, their processor, and a head for the data."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoImageProcessor,
    PreTrainedConfig,
)

from hecopipe.core.errors import InputError, describe
from hecopipe.core.seeds import derive_seed
from hecopipe.model.config import parse_any_config
from hecopipe.model.loading import MISSING_WEIGHT, from_pretrained
from hecopipe.model.sanitizing import sanitized_folder

_PROCESSOR_FILE = "preprocessor_config.json"
_DEFAULT_SIDE = 224
_SIDES = ("shortest_edge", "height", "width")


def channels_of(config: PreTrainedConfig) -> int:
    channels = getattr(config, "num_channels", 3)
    if channels not in (1, 3):
        raise InputError(f"the model takes {channels} channels: choose one that takes 1 or 3")
    return int(channels)


def _load_processor(folder: Path) -> Any:
    try:
        # Pillow's, so that a device with torchvision sees the same pixels as one without.
        with sanitized_folder(folder) as safe:
            return AutoImageProcessor.from_pretrained(safe, backend="pil", trust_remote_code=False)
    except Exception as error:
        problem = f"the model's {_PROCESSOR_FILE} does not load: {describe(error)}"
        raise InputError(problem) from None


def processor_from_json(text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _PROCESSOR_FILE).write_text(text, "utf-8")
        return _load_processor(Path(folder))


def choose_processor(folder: Path, config: PreTrainedConfig, side: int | None) -> Any:
    """Return the model's image processor, or a plain one, resized to `side` pixels if given."""
    if not any((folder / name).exists() for name in (_PROCESSOR_FILE, "processor_config.json")):
        from transformers import ViTImageProcessorPil

        own_side, halves = getattr(config, "image_size", None), [0.5] * channels_of(config)
        side = side or (own_side if isinstance(own_side, int) else _DEFAULT_SIDE)
        size = {"height": side, "width": side}
        return ViTImageProcessorPil(size=size, image_mean=halves, image_std=halves)
    processor = _load_processor(folder)
    if side:
        scale = side / side_of(processor)
        for name in ("size", "crop_size"):
            if own := getattr(processor, name, None):
                scaled = {key: round(own[key] * scale) for key in _SIDES if own.get(key)}
                setattr(processor, name, type(own)(**scaled))
    return processor


def side_of(processor: Any) -> int:
    """Return the side, in pixels, of the images that a processor produces."""
    crops = getattr(processor, "do_center_crop", False) and processor.crop_size
    size = crops or getattr(processor, "size", None) or {}
    return int(next(filter(None, map(size.get, _SIDES)), _DEFAULT_SIDE))


def classes_for(config: PreTrainedConfig, labels: Sequence[str]) -> list[str]:
    """Return the labels, in the model's own order if it has the same ones, to keep its head."""
    known = [name for _, name in sorted((config.id2label or {}).items())]
    return known if sorted(known) == sorted(labels) else list(labels)


def load_classifier(folder: Path, labels: Sequence[str], seed: int) -> Any:
    """Load the model in fp32. A head of another size is replaced, identically on every node."""
    config = parse_any_config((folder / "config.json").read_text("utf-8-sig"))
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    kinds: Any = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    kind = next((k for k in kinds if k.__name__ in (config.architectures or ())), kinds[0])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "head"))
        model, report = from_pretrained(kind, folder, config, ignore_mismatched_sizes=True)
    initialized = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
    if missing := [name for name in initialized if name.startswith(f"{model.base_model_prefix}.")]:
        raise InputError(MISSING_WEIGHT.format(min(missing)))
    return model.eval()
