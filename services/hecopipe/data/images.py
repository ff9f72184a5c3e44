"""Labelled images, from an archive of class folders or from CIFAR-10's binary files."""

from __future__ import annotations

import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from PIL import Image

from hecopipe.core.errors import InputError, describe
from hecopipe.data import pictures
from hecopipe.data.batches import shuffled
from hecopipe.data.examples import ImageExamples
from hecopipe.data.image_files import CIFAR_LABELS, CIFAR_SUFFIX, is_metadata_file
from hecopipe.data.image_folders import HELD_OUT_SPLITS, Entry, label_by_folder
from hecopipe.data.records import write_records

MAX_FILE_BYTES = 256 << 20
_CIFAR_SIDE, _CIFAR_CLASSES = 32, 10
_CIFAR_RECORD_BYTES = 1 + 3 * _CIFAR_SIDE**2
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 1000


class ImageSet:
    """Loads labelled images into the file `scratch`, shrunk to suit `wanted_side` pixels."""

    def __init__(self, path: Path, name: str, wanted_side: int, scratch: Path) -> None:
        self.name, self._wanted_side = name, wanted_side
        self._places: list[PurePosixPath | tuple[str, int]] = []
        self._cifar_labels: list[str] = []
        self._files = write_records(scratch, enumerate(self._read(path)))
        if not self._places:
            raise InputError(f"{name} has no images: give a folder of images for each class")
        self._entries = self._label()
        self.labels = list(self._cifar_labels) or sorted(
            {entry.label for entry in self._entries if entry.split == "train"}
        )

    def split(self, *, holds_out: bool) -> tuple[ImageExamples, ImageExamples | None]:
        """Return the training examples and, if `holds_out`, the evaluation examples."""
        if len(self.labels) < 2:
            raise InputError(f"{self.name} needs two classes or more, each a folder of images")
        train = self._examples("train", self.labels)
        held_out = self._examples(self._held_out_split, self.labels)
        if not len(train):
            raise InputError(f"{self.name} has only test images, and none to train on")
        if len(held_out) or not holds_out:
            return train, held_out if holds_out else None
        count = max(1, min(round(len(train) * _HELD_OUT_SHARE), _MAX_HELD_OUT))
        rows = [train.rows[index] for index in shuffled(len(train), 0).tolist()]
        return ImageExamples(self._files, rows[count:]), ImageExamples(self._files, rows[:count])

    def all_held_out(self, trained: ImageSet) -> ImageExamples:
        """Return this set for evaluation, with the classes of `trained`.
        A CIFAR test file has only class numbers, so it takes the names from there too."""
        if self._cifar_labels and trained._cifar_labels:
            self._cifar_labels[: len(trained._cifar_labels)] = trained._cifar_labels
        return self._examples(self._held_out_split or "train", trained.labels)

    @property
    def _held_out_split(self) -> str:
        splits = {entry.split for entry in self._entries}
        return next((each for each in HELD_OUT_SPLITS if each in splits), "")

    def _examples(self, split: str, labels: Sequence[str]) -> ImageExamples:
        classes = {label: index for index, label in enumerate(labels)}
        rows = []
        for number, entry in enumerate(self._entries):
            if entry.split != split:
                continue
            label = self._cifar_labels[int(entry.label)] if self._cifar_labels else entry.label
            if label not in classes:
                raise InputError(f"{self.name} holds out the class {label!r}, which is not trained")
            rows.append((number, classes[label]))
        return ImageExamples(self._files, rows)

    def _read(self, path: Path) -> Iterator[bytes]:
        if self.name.lower().endswith(CIFAR_SUFFIX):
            with path.open("rb") as file:
                yield from self._read_cifar(file, self.name, path.stat().st_size, "train")
            return
        if not tarfile.is_tarfile(path):
            raise InputError(
                f"an image classifier cannot learn from {self.name}: give a folder with a "
                "folder of images for each class, or CIFAR-10's binary version"
            )
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    place = PurePosixPath(member.name)
                    if not is_metadata_file(place) and (content := self._open(archive, member)):
                        yield from self._read_member(content, place, member.size)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is a damaged archive: {describe(error)}") from None

    def _open(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes] | None:
        try:
            return archive.extractfile(member)
        except (KeyError, RecursionError):
            raise InputError(f"{member.name} in {self.name} links outside the archive") from None

    def _read_member(self, file: IO[bytes], place: PurePosixPath, size: int) -> Iterator[bytes]:
        if size > MAX_FILE_BYTES:
            raise InputError(f"{place} is over the limit of {MAX_FILE_BYTES >> 20} MB: remove it")
        if place.name == CIFAR_LABELS:
            lines = file.read().decode("utf-8-sig", "replace").splitlines()
            self._cifar_labels = [line.strip() for line in lines if line.strip()]
        elif place.suffix.lower() == CIFAR_SUFFIX:
            split = "test" if place.name.lower().startswith("test") else "train"
            yield from self._read_cifar(file, str(place), size, split)
        elif place.name == "batches.meta":
            raise InputError(f"{self.name} is CIFAR's pickled version: get the binary one")
        else:
            self._places.append(place)
            yield pictures.tidy(file.read(), str(place), self._wanted_side)

    def _read_cifar(self, file: IO[bytes], name: str, size: int, split: str) -> Iterator[bytes]:
        if size % _CIFAR_RECORD_BYTES:
            raise InputError(
                f"{name} is cut short, or not in CIFAR-10's format: its {size:,} bytes are not a "
                f"whole number of {_CIFAR_RECORD_BYTES:,}-byte records"
            )
        while record := file.read(_CIFAR_RECORD_BYTES):
            self._places.append((split, record[0]))
            planes = np.frombuffer(record, np.uint8, offset=1).reshape(3, _CIFAR_SIDE, _CIFAR_SIDE)
            yield pictures.as_png(Image.fromarray(planes.transpose(1, 2, 0)))

    def _label(self) -> list[Entry]:
        paths = [place for place in self._places if isinstance(place, PurePosixPath)]
        records = [place for place in self._places if isinstance(place, tuple)]
        if paths and records:
            raise InputError(f"{self.name} has both CIFAR's files and images, such as {paths[0]}")
        if paths:
            self._cifar_labels = []
            return label_by_folder(paths)
        self._cifar_labels = self._cifar_labels or list(map(str, range(_CIFAR_CLASSES)))
        if (highest := max(label for _, label in records)) >= len(self._cifar_labels):
            raise InputError(
                f"{self.name} has the label {highest}, but only {len(self._cifar_labels)} classes: "
                f"is it in CIFAR-10's format? {CIFAR_LABELS} may name more"
            )
        return [Entry(split, str(label)) for split, label in records]
