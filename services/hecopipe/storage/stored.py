"""Plain classes to and from the JSON that is kept on disk. docs/formats.md describes each."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from hecopipe.core.errors import InputError
from hecopipe.storage.files import replacing

T = TypeVar("T")


class NewerFormatError(InputError):
    def __init__(self, path: Path, version: int) -> None:
        super().__init__(f"{path} has format {version}, from a newer HeCoPipe: upgrade this one")


adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object) -> str:
    return json.dumps(adapter(type(value)).dump_python(value))


def from_json(kind: type[T], text: str) -> T:
    value: T = adapter(kind).validate_python(json.loads(text))
    return value


def write_versioned(path: Path, version: int, value: object) -> None:
    fields = {"format_version": version} | adapter(type(value)).dump_python(value)
    with replacing(path) as partial:
        partial.write_text(json.dumps(fields, indent=1) + "\n")


def read_versioned(path: Path, version: int, kind: type[T]) -> T:
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format_version")) <= version:
            value: T = adapter(kind).validate_python(fields)
            return value
    except (ValueError, KeyError, TypeError, AttributeError, InputError):
        raise InputError(f"{path} is damaged") from None
    raise NewerFormatError(path, found)
