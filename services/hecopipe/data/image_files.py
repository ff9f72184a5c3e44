"""Telling image files from other files by their names."""

from __future__ import annotations

from pathlib import PurePath

from hecopipe.data.sources import is_hidden

CIFAR_SUFFIX, CIFAR_LABELS = ".bin", "batches.meta.txt"
_IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic",
}  # fmt: skip
_OTHER_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".html", ".db", ".ini", ".xmp", ".aae"}
_OTHER_NAMES = {"readme", "license", "licence", "icon\r"}


def is_packed_images(name: str) -> bool:
    return name.lower().endswith((CIFAR_SUFFIX, ".tar", ".tar.gz", ".tgz"))


def is_metadata_file(path: PurePath) -> bool:
    """Return whether a file beside images may be ignored. Any other file must be an image."""
    if any(map(is_hidden, path.parts)):
        return True
    is_other = path.suffix.lower() in _OTHER_SUFFIXES or path.name.lower() in _OTHER_NAMES
    return is_other and path.name != CIFAR_LABELS


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in {*_IMAGE_SUFFIXES, CIFAR_SUFFIX}
