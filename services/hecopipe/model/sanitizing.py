"""Removing dangerous settings from a model's files, which may come from a peer.

transformers opens the paths in them, fetches the kernels and repositories that they name, and calls
any class of its own.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hecopipe.core.errors import InputError
from hecopipe.storage.model_files import SETTINGS_PATTERNS

_DROPPED = re.compile(
    r"auto_map|init_inputs|transformers_weights|backbone|custom_pipelines"
    r"|_?(attn|experts)_implementation\w*|\w+_(file|files|path)"
)
_CLASS_NAMES = {
    "tokenizer_class": r"(?!Auto)\w+(Tokenizer|TokenizerFast|Backend)",
    "image_processor_type": r"(?!Auto)\w+ImageProcessor(Fast|Pil)?",
    "feature_extractor_type": r"(?!Auto)\w+(FeatureExtractor|ImageProcessor)",
}
_READ_AS_ARGUMENTS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_FREE_FORM = ("id2label", "label2id", "added_tokens_decoder")  # their keys are not settings


def sanitized(settings: Any) -> Any:
    if isinstance(settings, list):
        return list(map(sanitized, settings))
    if not isinstance(settings, dict):
        return settings
    for key, pattern in _CLASS_NAMES.items():
        if settings.get(key) and not re.fullmatch(pattern, str(settings[key])):
            name = str(settings[key])[:80]
            raise InputError(f"the model's {key} cannot be {name!r}: name a class of that kind")
    return {
        key: value if key in _FREE_FORM else sanitized(value)
        for key, value in settings.items()
        if isinstance(value, int | float) or not _DROPPED.fullmatch(key)
    }


@contextmanager
def sanitized_folder(folder: Path) -> Iterator[Path]:
    """Yield a sanitized copy of a model's folder, without weights, to load a preprocessor from."""
    with tempfile.TemporaryDirectory() as scratch:
        for path in {path for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern)}:
            if path.name == "config.json" or path.name in _READ_AS_ARGUMENTS:
                settings = sanitized(_read(path))
                if path.name != "config.json":
                    settings = {k: v for k, v in settings.items() if not _names_a_file(k, v)}
                Path(scratch, path.name).write_text(json.dumps(settings))
            elif path.name != "adapter_config.json":
                Path(scratch, path.name).symlink_to(path.resolve())
        yield Path(scratch)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"the model's {path.name} is not valid JSON: copy it again") from None


def _names_a_file(key: str, value: Any) -> bool:
    """Return whether a setting may be a path, as tokenizers accept for a vocabulary."""
    if re.search(r"_tokens?$|chat_template", key):
        return False
    texts = value if isinstance(value, list) else [value]
    return any(isinstance(text, str) and ("/" in text or os.path.lexists(text)) for text in texts)
