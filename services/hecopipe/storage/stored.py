"""Dataclasses to and from the JSON that is kept on disk. docs/reference/formats.md lists each."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import zstandard
from pydantic import TypeAdapter

from hecopipe.core.errors import InputError, PeerError
from hecopipe.storage.files import replacing

T = TypeVar("T")

_MAX_PACKED_BYTES = 16 << 20
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class NewerFormatError(InputError):
    def __init__(self, path: Path, version: int) -> None:
        super().__init__(f"{path} has format {version}, from a newer HeCoPipe: upgrade this one")


def to_json(value: object) -> str:
    return json.dumps(_adapter(type(value)).dump_python(value))


def from_fields(kind: type[T], fields: object) -> T:
    return cast(T, _adapter(kind).validate_python(fields))


def from_json(kind: type[T], text: str) -> T:
    return from_fields(kind, json.loads(text))


def pack(value: object) -> bytes:
    """Return a value as compressed JSON, for a slow link."""
    return zstandard.compress(to_json(value).encode())


def unpack(kind: type[T], packed: bytes) -> T:
    with suppress(zstandard.ZstdError, ValueError, RecursionError, InputError):
        if 0 <= zstandard.frame_content_size(packed) <= _MAX_PACKED_BYTES:
            return from_json(kind, zstandard.decompress(packed).decode())
    raise PeerError(f"a {kind.__name__.lower()} from a peer is damaged")


def write_versioned(path: Path, version: int, value: object, *, is_secret: bool = False) -> None:
    fields = {"format_version": version} | _adapter(type(value)).dump_python(value)
    with replacing(path) as partial:
        partial.touch(0o600 if is_secret else 0o666)
        partial.write_text(json.dumps(fields, indent=1) + "\n")


def read_versioned(path: Path, version: int, kind: type[T]) -> T:
    try:
        fields = json.loads(path.read_bytes())
        if (found := fields.pop("format_version")) <= version:
            return from_fields(kind, fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, InputError):
        raise InputError(f"{path} is damaged") from None
    raise NewerFormatError(path, found)
