"""A job's files on this machine, checked as far as that needs no model."""

from __future__ import annotations

import errno
from dataclasses import dataclass
from pathlib import Path

from hecopipe.client import hub_data
from hecopipe.data.folders import pack_folder
from hecopipe.data.image_files import is_packed_images
from hecopipe.data.reading import Reading
from hecopipe.errors import InputError
from hecopipe.files import FileRef
from hecopipe.model_files import ModelRef, list_model_files
from hecopipe.spec import DataSpec


@dataclass(frozen=True)
class Inputs:
    model: ModelRef
    model_dir: Path | None
    data: FileRef
    eval_data: FileRef | None
    paths: dict[FileRef, Path]

    @property
    def unit(self) -> str:
        return "images" if is_packed_images(self.data.name) else "tokens"

    @classmethod
    def find(
        cls, model: str, data: Path, eval_data: Path | None, spec: DataSpec, scratch: Path
    ) -> Inputs:
        data_file, path = find_data(data, spec, scratch / "data")
        paths, eval_file = {data_file: path}, None
        if eval_data:
            eval_file, path = find_data(eval_data, spec, scratch / "eval-data")
            paths[eval_file] = path
        reference, folder = find_model(model)
        paths |= {file: folder / file.name for file in reference.files if folder}
        return cls(reference, folder, data_file, eval_file, paths)


def find_model(model: str) -> tuple[ModelRef, Path | None]:
    if folder := model_folder(model):
        return ModelRef(str(folder), files=list_model_files(folder, model)), folder
    return ModelRef(model), None


def find_data(
    path: Path, spec: DataSpec, archive: Path, *, checks: bool = True
) -> tuple[FileRef, Path]:
    """A folder is packed into `archive`, and a data set is fetched to there."""
    try:
        name, stored = path.name, archive
        if str(path).startswith(hub_data.PREFIX) and not path.exists():
            hub_data.fetch_data_set(str(path), spec, archive)
            name = f"{name.replace(':', '-')}.jsonl"
        elif path.is_dir():
            name = (path.resolve().name or "data") + ".tar" * pack_folder(path, archive)
        elif path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device: give a file")
        else:
            stored = path
        if checks and not is_packed_images(name):
            Reading(stored, str(path) if stored == path or path.is_dir() else name, spec).check()
        return FileRef.of(stored, name), stored
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(
                f"no room in {archive.parent} to pack {path}: set TMPDIR to a larger disk"
            ) from None
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None


def model_folder(model: str) -> Path | None:
    if not model.strip():
        raise InputError("--model is empty: give a folder, or a name on huggingface.co")
    path = Path(model).expanduser()
    if path.is_dir():
        is_a_run = (path / "run.json").exists() and not (path / "config.json").exists()
        if is_a_run and not (path / "model").is_dir():
            raise InputError(
                f"the run in {model} has no model yet: finish it with `train --resume`"
            )
        return (path / "model" if is_a_run else path).resolve()
    if path.exists():
        raise InputError(f"{model} is a file: give the folder that holds the model")
    if model.startswith(("/", ".", "~")):
        raise InputError(f"there is no model folder {model}")
    return None
