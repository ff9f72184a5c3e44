"""Protobuf messages to and from the plain classes that have the same field names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel

from hecopipe.schema.spec import checked

T = TypeVar("T")


def to_fields(value: Any) -> Any:
    """Convert a value to nested dicts and lists, for a message's constructor or for JSON."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return {name: to_fields(each) for name, each in vars(value).items()}
    if isinstance(value, tuple | list) and value and not isinstance(value[0], int):
        return [to_fields(each) for each in value]
    return value


def from_message(kind: type[T], message: Message) -> T:
    return checked(kind, _read(message))


def _read(value: Any) -> Any:
    if isinstance(value, Message):
        return {
            field.name: _read(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
            if not field.has_presence or value.HasField(field.name)
        }
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    items = list(value)
    return [_read(each) for each in items] if items and isinstance(items[0], Message) else items
