"""What the value of --model names: a model on the hub, a folder, or a run."""

from __future__ import annotations

from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.storage.model_files import ModelRef, list_model_files


def find_model(model: str) -> tuple[ModelRef, Path | None]:
    if folder := model_folder(model):
        return ModelRef(str(folder), files=list_model_files(folder, model)), folder
    return ModelRef(model), None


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


def short_name(model: str) -> str:
    """Return what a model is called in requests: a hub's name, or a run's or a folder's."""
    path = Path(model).expanduser()
    if not path.is_dir():
        return model
    path = path.resolve()
    return path.parent.name if (path.parent / "run.json").exists() else path.name
