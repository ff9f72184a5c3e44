"""Finding a job's files, and checking its data without loading the model."""

from __future__ import annotations

import errno
from dataclasses import dataclass
from pathlib import Path

from hecopipe.client import hub_data
from hecopipe.client.origin import Origin
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.data.folders import kinds_in, pack_folder
from hecopipe.data.image_files import is_packed_images
from hecopipe.data.reading import Reading
from hecopipe.schema.request import JobRequest
from hecopipe.schema.spec import DataSpec, TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import read_config


@dataclass(frozen=True)
class Inputs:
    origin: Origin
    data: FileRef
    eval_data: FileRef | None
    paths: dict[FileRef, Path]

    @property
    def unit(self) -> str:
        return "images" if is_packed_images(self.data.name) else "tokens"

    def request(self, spec: TrainSpec) -> JobRequest:
        model, start = self.origin.model, self.origin.start
        return JobRequest(model, self.data, self.eval_data, spec, defers_merge=True, start=start)

    @classmethod
    def find(
        cls,
        origin: Origin,
        data: Path,
        eval_data: Path | None,
        spec: TrainSpec,
        scratch: Path,
        earlier: JobRequest | None = None,
    ) -> Inputs:
        """Locate, pack and hash the inputs. `earlier` is the request of a run being resumed."""
        model, folder = origin.model.name, origin.folder
        paths = {file: folder / file.name for file in origin.model.files if folder}
        paths |= origin.paths

        def find(path: Path, name: str, old: FileRef | None) -> FileRef:
            if old:
                images = is_packed_images(old.name)
            else:
                images = path.is_dir() and _wants_images(model, folder, path, spec)
            file, paths[file] = find_data(path, spec, scratch / name, as_images=images, earlier=old)
            return file

        data_file = find(data, "data", earlier.data if earlier else None)
        old_eval = earlier.eval_data if earlier else None
        eval_file = find(eval_data, "eval-data", old_eval) if eval_data else None
        return cls(origin, data_file, eval_file, paths)


def _wants_images(model: str, folder: Path | None, data: Path, spec: TrainSpec) -> bool:
    """Return whether to read a folder as images. If it also has text, the model decides."""
    has_text, has_images = kinds_in(data)
    if not (has_text and has_images):
        return has_images
    if folder is None:
        from hecopipe.model.library import configure_libraries

        configure_libraries()
        from hecopipe.model import hub

        try:
            folder = hub.download(model, weights=False)
        except HecopipeError:  # only the scheduler may reach the hub; a classifier needs workers
            return bool(spec.workers) and not spec.seq_len and not spec.lora_rank
    return '"vocab_size"' not in (config := read_config(folder, model)) or "ForImageCl" in config


def find_data(
    path: Path,
    spec: DataSpec,
    archive: Path,
    *,
    checks: bool = True,
    as_images: bool = False,
    earlier: FileRef | None = None,
) -> tuple[FileRef, Path]:
    """Return the data's reference and file. A folder is packed into `archive`, and a Hub dataset
    is downloaded to it. When a run is resumed, `earlier` is the data that it began with."""
    try:
        name, stored = path.name, archive
        if str(path).startswith(hub_data.PREFIX) and not path.exists():
            hub_data.fetch_data_set(str(path), spec, archive)
            name = f"{name.replace(':', '-')}.jsonl"
        elif path.is_dir():
            name = (path.resolve().name or "data") + ".tar" * as_images
            pack_folder(path, archive, as_images=as_images)
            if earlier and not earlier.matches(archive):  # older runs skipped workbooks
                pack_folder(path, archive, as_images=as_images, reads_workbooks=False)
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
