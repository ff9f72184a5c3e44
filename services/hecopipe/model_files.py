"""Which files make a model, for the client that uploads them and the services that read them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hecopipe.errors import InputError
from hecopipe.files import FileRef

# No code and no pickles: neither *.py nor *.bin.
SETTINGS_PATTERNS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
WEIGHT_PATTERNS = ("model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors")


@dataclass(frozen=True)
class ModelRef:
    name: str
    revision: str = ""
    files: tuple[FileRef, ...] = ()


def list_model_files(folder: Path, name: str) -> tuple[FileRef, ...]:
    def matching(patterns: tuple[str, ...]) -> list[Path]:
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        # macOS leaves "._config.json" beside each file on a USB stick.
        return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))

    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} is an adapter, not a model: give the merged model's folder")
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json: is it a Hugging Face model folder?")
    if not matching(WEIGHT_PATTERNS):
        raise InputError(
            f"{name} has no model.safetensors. Pickled weights (*.bin) are never read: "
            "load and save the model once with transformers to convert them"
        )
    return tuple(map(FileRef.of, matching(SETTINGS_PATTERNS + WEIGHT_PATTERNS)))
