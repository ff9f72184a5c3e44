"""Packing a user's folder for the upload. The same files give the same bytes."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from hecopipe.data.encodings import declared_encoding
from hecopipe.data.image_files import CIFAR_LABELS, is_image, is_litter
from hecopipe.data.sources import (
    HEAD_BYTES,
    LEFT_OUT,
    PARQUET,
    is_hidden,
    unpacker_for,
    why_no_data,
)
from hecopipe.errors import InputError

_TEXT_SUFFIXES = {
    ".txt", ".md", ".rst", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".zst",
}  # fmt: skip
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_infos?\.json|desktop\.ini|~\$.*", re.IGNORECASE
)


def pack_folder(folder: Path, archive: Path) -> bool:
    """Whether it is one of images. Those may each have a label file, and texts an illustration."""
    names = sorted(name for name in _files_in(folder) if not is_hidden(name.name))
    if not names:
        raise InputError(f"{folder} is a folder with no files")
    texts = [n for n in names if n.suffix.lower() in _TEXT_SUFFIXES]
    texts = [n for n in texts if not _ABOUT_THE_DATA.fullmatch(n.name)]
    images = list(filter(is_image, names))
    has_classes = len({each.parent for each in images}) > 1 or CIFAR_LABELS in {
        t.name for t in texts
    }
    is_of_images = len(images) >= (len(texts) - 2 if has_classes else 2 * len(texts) + 1)
    with tarfile.open(archive, "w") as packed:
        for name in names:
            path, entry = folder / name, tarfile.TarInfo(name.as_posix())
            if is_of_images and is_litter(name):
                continue
            path.stat()  # which names a link that leads nowhere
            if not path.is_file():
                raise InputError(f"{path} is a pipe or a device, not a file")
            with path.open("rb") as file:
                if not is_of_images and (reason := _why_left_out(name, file.read(HEAD_BYTES))):
                    entry.pax_headers = {LEFT_OUT: reason}
                else:
                    entry.size = path.stat().st_size
                file.seek(0)
                packed.addfile(entry, file)
    return is_of_images


def _why_left_out(name: Path, head: bytes) -> str:
    if _ABOUT_THE_DATA.fullmatch(name.name):
        return "it is about the data"
    if kind := why_no_data(head):
        return f"it is {kind}"
    is_readable = head.startswith(PARQUET) or unpacker_for(head) or declared_encoding(head)
    return "it is not text" if is_image(name) or (b"\0" in head and not is_readable) else ""


def _files_in(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(root := folder.resolve(), onerror=fail, followlinks=True):
        here = Path(parent)
        above = {each.resolve() for each in (here, *here.parents)}  # a link may lead back up
        folders[:] = [f for f in folders if not is_hidden(f) and (here / f).resolve() not in above]
        yield from ((here / name).relative_to(root) for name in files)
