"""Finding a model on the scheduler's disk, whether the client uploaded it or it is from the hub."""

from __future__ import annotations

from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.storage.files import FileStore, link_folder
from hecopipe.storage.model_files import ModelRef, list_model_files, usable
from hecopipe.storage.weight_files import stored_tensors


def settings_folder(model: ModelRef, store: FileStore, job_folder: Path) -> Path:
    """Return a folder with at least the config and the tokenizer, without downloading weights."""
    if model.files:
        found = {file.name: store.find(file) for file in usable(model.files)}
        return link_folder(job_folder / "base", {n: path for n, path in found.items() if path})
    from hecopipe.model import hub

    return hub.download(model.name, model.revision, weights=False)


def is_here(model: ModelRef, store: FileStore) -> bool:
    if model.files:
        return all(map(store.find, model.files))
    from hecopipe.model import hub

    folders = hub.cached(model.name, model.revision) if model.revision else []
    try:
        return any(map(stored_tensors, folders))
    except InputError:  # `plan` leaves a snapshot with no weights
        return False


def complete(model: ModelRef, folder: Path) -> ModelRef:
    """Get the weights into `folder` too, and return exactly the files that a node must load."""
    revision = "" if model.files else folder.name  # the hub names a snapshot after its commit
    if not model.files:
        from hecopipe.model import hub

        hub.download(model.name, revision, weights=True)
    files = list_model_files(folder, model.name)
    needed = tuple(f for f in files if f.name == "config.json" or ".safetensors" in f.name)
    return ModelRef(model.name, revision, needed)
