"""A field's value as text, whether it came from JSON, a table, Parquet or a workbook."""

from __future__ import annotations

import ast
import datetime
import json
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

from hecopipe.data.samples import Place

_KINDS = {bool: "true or false", list: "a list", dict: "an object"}
_NO = {"false", "no", "0", "0.0"}


class Number(float):
    """Keeps a JSON number's spelling, so that a price of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> Number:
        self = super().__new__(cls, spelling)
        self.spelling = spelling
        return self


def is_missing(value: Any) -> bool:
    """Return whether a field is empty. NaN counts, since pandas writes empty cells that way."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_off(flag: Any) -> bool:
    """Return whether a flag or a weight is false or zero. A missing one is not."""
    return str(flag).strip().lower() in _NO


def as_text(value: Any, name: str, place: Place) -> str:
    """Return a prompt or an answer, which may also be a number, a date, or true or false."""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return "" if is_missing(value) else getattr(value, "spelling", str(value))
    return checked_text(value, name, place)


def checked_text(value: Any, name: str, place: Place) -> str:
    """Return a field that must be text. An empty one gives an empty string."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str):
        other = "a number" if isinstance(value, int | float) else type(value).__name__
        raise place.error(
            f"the field {name!r} is {_KINDS.get(type(value), other)}, and must be text"
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise place.error(f"the field {name!r} has {half}, which is half a character") from None
    return value


def as_json(value: Any, name: str, place: Place) -> Any:
    """Return a nested value with only the types that JSON has."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise place.error(f"the field {name!r} cannot be written as JSON") from None
    return json.loads(checked_text(text, name, place))


def parsed(value: Any) -> Any:
    """Return what a table's cell holds: JSON, or a list as pandas writes it, or else the text."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    return value.strip() or None
