"""Reading the headers of safetensors files, and writing such files from raw bytes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hecopipe.core.errors import InputError
from hecopipe.storage.files import PIECE_BYTES

INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000
_FORMS = {"BF16": "bf16", "F16": "fp16"}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: Sequence[int]
    path: Path
    start: int
    size: int

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as source:
            source.seek(self.start)
            for done in range(0, self.size, PIECE_BYTES):
                yield source.read(min(PIECE_BYTES, self.size - done))


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Return the tensors that transformers would load from a folder, sorted by name."""
    paths = [folder / _WHOLE]
    if not paths[0].exists() and (folder / INDEX).exists():
        names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        paths = [folder / name for name in set(names)]
    return sorted((each for path in paths for each in tensors_in(path)), key=lambda t: t.name)


def stored_form(folder: Path) -> str:
    """Return the narrowest of "bf16", "fp16" and "fp32" that holds all the matrices exactly."""
    matrices = (t for t in stored_tensors(folder) if len(t.shape) == 2 and "/" not in t.name)
    floats = {each.dtype for each in matrices if "F" in each.dtype}
    return _FORMS.get(floats.pop(), "fp32") if len(floats) == 1 else "fp32"


class Writable(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def size(self) -> int: ...
    def pieces(self) -> Iterator[bytes]: ...


def write_tensors(tensors: Iterable[Writable], path: Path) -> None:
    """Write a safetensors file, a piece at a time. The same tensors give the same bytes."""
    # The widest first, which keeps each aligned.
    ordered = sorted(tensors, key=lambda t: (-t.size // max(1, math.prod(t.shape)), t.name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for each in ordered:
        span = [at, at := at + each.size]
        header[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with path.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for each in ordered:
            out.writelines(each.pieces())


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else _WHOLE


def write_index(folder: Path) -> None:
    tensors = [t for path in sorted(folder.glob("model-*.safetensors")) for t in tensors_in(path)]
    index = {
        "metadata": {"total_size": sum(each.size for each in tensors)},
        "weight_map": {each.name: each.path.name for each in tensors},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def tensors_in(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        found, base, size = [], 8 + length, path.stat().st_size
        for name, each in header.items():
            start, end = map(int, each["data_offsets"])
            if not 0 <= start <= end <= size - base:
                raise ValueError(name)
            dtype, shape = str(each["dtype"]), list(map(int, each["shape"]))
            found.append(StoredTensor(name, dtype, shape, path, base + start, end - start))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        problem = f"{path.name} is missing, damaged or cut short; copy it again"
        raise InputError(f"the model's weights do not load: {problem}") from None
    return found
