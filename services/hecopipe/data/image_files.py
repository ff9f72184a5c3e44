"""Which of a user's files are images."""

from __future__ import annotations

from pathlib import PurePath

from hecopipe.data.sources import is_hidden

CIFAR_SUFFIX, CIFAR_LABELS = ".bin", "batches.meta.txt"
_IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic",
}  # fmt: skip
_LITTER_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".html", ".db", ".ini", ".xmp", ".aae"}
_LITTER_NAMES = {"readme", "license", "licence", "icon\r"}


def is_packed_images(name: str) -> bool:
    return name.lower().endswith((CIFAR_SUFFIX, ".tar", ".tar.gz", ".tgz"))


def is_system_file(path: PurePath) -> bool:
    """What lies beside images, and is none. Any other file must be one."""
    if any(map(is_hidden, path.parts)):
        return True
    is_note = path.suffix.lower() in _LITTER_SUFFIXES or path.name.lower() in _LITTER_NAMES
    return is_note and path.name != CIFAR_LABELS


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in {*_IMAGE_SUFFIXES, CIFAR_SUFFIX}
