"""A job's files on this machine, checked as far as that needs no model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hecopipe.data.text import read_text
from hecopipe.errors import InputError
from hecopipe.files import FileRef
from hecopipe.model_files import ModelRef, list_model_files


@dataclass(frozen=True)
class Inputs:
    model: ModelRef
    model_dir: Path | None
    data: FileRef
    eval_data: FileRef | None
    paths: dict[FileRef, Path]

    @classmethod
    def find(cls, model: str, data: Path, eval_data: Path | None) -> Inputs:
        data_file = _text_file(data)
        eval_file = _text_file(eval_data) if eval_data else None
        paths = {data_file: data}
        if eval_file and eval_data:
            paths[eval_file] = eval_data
        folder = _model_folder(model)
        if folder is None:
            return cls(ModelRef(model), None, data_file, eval_file, paths)
        files = list_model_files(folder, model)
        paths |= {file: folder / file.name for file in files}
        return cls(ModelRef(str(folder), files=files), folder, data_file, eval_file, paths)


def _text_file(path: Path) -> FileRef:
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise InputError(f"{path} is {kind}: give one text file")
        for _ in read_text(path, str(path)):
            pass
        return FileRef.of(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _model_folder(model: str) -> Path | None:
    if not model.strip():
        raise InputError("--model is empty: give a folder, or a name on huggingface.co")
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{model} is a file: give the folder that holds the model")
    if model.startswith(("/", ".", "~")):
        raise InputError(f"there is no model folder {model}")
    return None
