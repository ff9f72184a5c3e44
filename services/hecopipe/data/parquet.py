"""Streaming reader for Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile

from hecopipe.core.errors import InputError
from hecopipe.data.samples import Place
from hecopipe.data.shapes import Shape, find_shape
from hecopipe.data.sources import Source
from hecopipe.schema.spec import DataSpec

_BATCH_ROWS, _BUFFER_BYTES = 128, 1 << 20


def parquet_rows(source: Source, spec: DataSpec) -> Iterator[tuple[Shape, Place, dict[str, Any]]]:
    """Yield each row with only the columns in use, since the others may hold large images."""
    with source.open(seekable=True) as file:
        try:
            table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            shape = find_shape(table.schema_arrow.names, spec, Place(source.name))
            columns = list(shape.fields.values())
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield shape, Place(source.name, number, unit="row"), _without_padding(row)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{source.name} is a damaged Parquet file: {cause}") from None


def _without_padding(value: Any, is_padded: bool = False) -> Any:
    """Drop the nulls with which Parquet gives each tool the parameters of all the others."""
    if isinstance(value, list):
        return [_without_padding(each, is_padded) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_padding(each, is_padded or key in ("arguments", "parameters"))
        for key, each in value.items()
        if not (is_padded and each is None)
    }
