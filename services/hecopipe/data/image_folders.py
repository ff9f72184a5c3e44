"""Deriving each image's class and split from the folders that it is in."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from hecopipe.core.errors import InputError

# The first of these that a data set has is held out.
HELD_OUT_SPLITS = ("val", "test")
_SPLIT_NAMES = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev", "eval"},
    "test": {"test", "testing"},
}


class Entry(NamedTuple):
    split: str  # "unused" for an image that is left out
    label: str


def label_by_folder(paths: Sequence[PurePosixPath]) -> list[Entry]:
    folders = [path.parts[:-1] for path in paths]
    # An archive usually has one folder around everything.
    while all(len(each) > 1 and each[0] == folders[0][0] for each in folders):
        folders = [each[1:] for each in folders]
    splits = {each[0]: _split_of(each[0]) for each in folders if each}
    with_classes = {splits[each[0]] for each in folders if len(each) > 1}
    # Among "car" and "bus", a "train" with only images in it is a class.
    has_splits = "train" in with_classes or ("train" in splits.values() and all(splits.values()))
    entries = []
    for path, each in zip(paths, folders, strict=True):
        split = splits[each[0]] if has_splits and each else "train"
        if not split:
            raise InputError(
                f"the folder {each[0]} lies beside the training set, and is not named val or test: "
                "rename it, or move it away"
            )
        if split != "train" and split not in with_classes:  # a contest's unlabelled test set
            entries.append(Entry("unused", ""))
        elif len(each) <= has_splits:
            raise InputError(f"{path} has no class: put it in a folder named after its class")
        else:
            # macOS and Linux spell an accented name differently.
            label = each[has_splits].encode(errors="replace").decode()
            entries.append(Entry(split, unicodedata.normalize("NFC", label)))
    return entries


def _split_of(folder: str) -> str:
    words = set(re.findall("[a-z]+", folder.lower()))
    return next((split for split, names in _SPLIT_NAMES.items() if words & names), "")
