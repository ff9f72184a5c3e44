"""Packing a user's folder for the upload. The same files give the same bytes."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from hecopipe.core.errors import InputError
from hecopipe.data.encodings import declared_encoding
from hecopipe.data.image_files import CIFAR_LABELS, is_image, is_metadata_file
from hecopipe.data.sources import (
    HEAD_BYTES,
    LEFT_OUT,
    PARQUET,
    ZIP,
    Source,
    is_hidden,
    unpacker_for,
    why_no_data,
)
from hecopipe.data.workbooks import is_workbook

_METADATA_NAMES = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_infos?\.json|desktop\.ini|~\$.*", re.IGNORECASE
)


def kinds_in(folder: Path) -> tuple[bool, bool]:
    """Return whether a folder has files that may be text data, and whether it has images."""
    try:
        names = list(_files_in(folder))
    except OSError:  # pack_folder will report the cause
        return True, False
    others = (n for n in names if not is_image(n) and not _METADATA_NAMES.fullmatch(n.name))
    return any(name.name != CIFAR_LABELS for name in others), any(map(is_image, names))


def pack_folder(
    folder: Path, archive: Path, *, as_images: bool, reads_workbooks: bool = True
) -> None:
    """Write a folder as a tar archive. A file left out of text data is listed with the reason."""
    names = sorted(_files_in(folder))
    if not names:
        raise InputError(f"{folder} is a folder with no files: give the one that has the data")
    with tarfile.open(archive, "w") as packed:
        for name in names:
            path, entry = folder / name, tarfile.TarInfo(name.as_posix())
            if as_images and is_metadata_file(name):
                continue
            path.stat()  # raises for a broken link
            if not path.is_file():
                raise InputError(f"{path} is a pipe or a device, not a file: move it away")
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
                if not as_images and (reason := _why_left_out(path, head, reads_workbooks)):
                    entry.pax_headers = {LEFT_OUT: reason}
                else:
                    entry.size = path.stat().st_size
                file.seek(0)
                packed.addfile(entry, file)


def _why_left_out(name: Path, head: bytes, reads_workbooks: bool) -> str:
    if _METADATA_NAMES.fullmatch(name.name):
        return "it is about the data"
    if reads_workbooks and is_workbook(Source.of(name, name.name)):
        return ""
    if head.startswith(ZIP):  # these reasons are in the archive, whose hash a stored run checks
        return "it is a workbook, a document or a zip archive: save it as CSV or text, or unpack it"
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
        yield from ((here / name).relative_to(root) for name in files if not is_hidden(name))
