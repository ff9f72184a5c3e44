"""Which files make a model, for the client that uploads them and the services that read them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.storage.files import FileRef

# No code and no pickles: neither *.py nor *.bin.
SETTINGS_PATTERNS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
WEIGHT_PATTERNS = ("model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors")
_MAX_NAME_LENGTH = 1024
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class ModelRef:
    name: str
    revision: str = ""
    files: tuple[FileRef, ...] = ()

    def __post_init__(self) -> None:
        if len(self.name) > _MAX_NAME_LENGTH:
            raise InputError(f"a model's name may have up to {_MAX_NAME_LENGTH} characters")
        if not re.fullmatch(r"(\w[\w.-]{0,99})?", self.revision):  # it becomes part of a path
            raise InputError(f"{self.revision[:100]!r} is not a commit on the hub")


@dataclass(frozen=True)
class AdapterRef:
    """A finished run's LoRA adapter and settings files, to serve on top of its base model."""

    adapter: FileRef
    settings: tuple[FileRef, ...] = ()
    trained_tokens: tuple[int, ...] = ()  # whose rows of the head the adapter holds


def read_config(folder: Path, name: str) -> str:
    if not (folder / "config.json").exists():
        raise InputError(f"{name} has no config.json: is it a transformers model?")
    return (folder / "config.json").read_text("utf-8-sig", "replace")


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    # macOS leaves "._config.json" beside each file on a USB stick.
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def list_model_files(folder: Path, name: str) -> tuple[FileRef, ...]:
    if (folder / _ADAPTER_CONFIG).is_file():
        raise InputError(f"{name} is an adapter, not a model: give the merged model's folder")
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json: is it a Hugging Face model folder?")
    if not matching_files(folder, WEIGHT_PATTERNS):
        raise InputError(
            f"{name} has no model.safetensors. Pickled weights (*.bin) are never read: "
            "load and save the model once with transformers to convert them"
        )
    check_index(folder)
    return tuple(map(FileRef.of, matching_files(folder, SETTINGS_PATTERNS + WEIGHT_PATTERNS)))


def usable(files: Iterable[FileRef]) -> list[FileRef]:
    """Filter a peer's files: with any others, transformers might read a pickle or follow a path."""
    patterns = SETTINGS_PATTERNS + WEIGHT_PATTERNS
    plain = (file for file in files if re.fullmatch(r"[^./][^/]*", file.name))
    plain = (file for file in plain if file.name != _ADAPTER_CONFIG)
    return [file for file in plain if any(fnmatchcase(file.name, each) for each in patterns)]


def check_index(folder: Path) -> None:
    """Reject a shard index that names outside files, since transformers would open them."""
    for path in folder.glob("[!.]*.safetensors.index.json"):
        try:
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            foreign = [name for name in shards if "/" in name or not name.endswith(".safetensors")]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"the model's {path.name} is not an index of weights") from None
        if foreign:
            raise InputError(f"{path.name} names {foreign[0]!r}, which is not the model's own file")
