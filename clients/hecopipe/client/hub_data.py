"""Downloading a dataset from the Hugging Face Hub. It needs the `datasets` extra."""

from __future__ import annotations

import datetime
import json
from decimal import Decimal
from pathlib import Path

from hecopipe.core.errors import InputError, describe
from hecopipe.data.samples import Place
from hecopipe.data.shapes import find_shape
from hecopipe.schema.spec import DataSpec

PREFIX = "hf:"


def fetch_data_set(given: str, spec: DataSpec, path: Path) -> None:
    """Write the used columns of `given`, hf:NAME[:CONFIG][:SPLIT], to `path` as JSON Lines."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"{given} needs an extra: pip install '.[datasets]'") from None
    name, *rest = given.removeprefix(PREFIX).split(":")
    if not name or len(rest) > 2:
        raise InputError(f"{given}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT")
    config, split = (rest[0] if len(rest) == 2 else None), (rest[-1] if rest else "train")
    datasets.disable_progress_bars()
    columns: list[str] = []
    try:
        rows = datasets.load_dataset(name, config, split=split, streaming=True)
        with path.open("w", encoding="utf-8") as file:
            for row in rows:
                columns = columns or [*find_shape(list(row), spec, Place(given)).fields.values()]
                record = {each: row[each] for each in columns}
                file.write(json.dumps(record, default=_as_text) + "\n")
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"could not read {given}: {describe(error)}") from None


def _as_text(value: object) -> str:
    """Return a date or a decimal as text, and any other value, such as an image, as its type."""
    is_text = isinstance(value, datetime.date | datetime.time | Decimal)
    return str(value) if is_text else type(value).__name__
