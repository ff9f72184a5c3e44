"""Parquet, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow
from pyarrow.parquet import ParquetFile

from hecopipe.core.errors import InputError
from hecopipe.data.samples import Place
from hecopipe.data.sources import Source

_ROWS_AT_ONCE, _BUFFER_BYTES = 128, 1 << 20


def parquet_rows(
    source: Source, choose_columns: Callable[[Sequence[str]], Sequence[str]]
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Other columns, which may hold pictures, are not read."""
    with source.open(seekable=True) as file:
        try:
            table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            columns = list(choose_columns(table.schema_arrow.names))
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Place(source.name, number, unit="row"), _without_padding(row)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{source.name} is a damaged Parquet file: {cause}") from None


def _without_padding(value: Any, is_padded: bool = False) -> Any:
    """Parquet gives each tool the parameters of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_padding(each, is_padded) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_padding(each, is_padded or key in ("arguments", "parameters"))
        for key, each in value.items()
        if not (is_padded and each is None)
    }
