"""Reading and packing a plain text for the baselines, which have no data layer of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hecopipe.core.errors import InputError
from hecopipe.data.rows import PackedRows
from hecopipe.data.text import between_words, decode_text


def read_text(path: Path, name: str) -> Iterator[str]:
    has_text = False
    for piece in between_words(decode_text(path, name)):
        has_text = has_text or bool(piece.strip())
        yield piece
    if not has_text:
        raise InputError(f"{name} is empty: there is no text to train on")


def pack_text(
    path: Path, name: str, encode: Callable[[str], list[int]], seq_len: int, token_file: Path
) -> PackedRows:
    count = 0
    with token_file.open("wb") as file:
        for piece in read_text(path, name):
            tokens = np.array(encode(piece), np.uint32)
            file.write(tokens.tobytes())
            count += tokens.size
    if count < 2:
        raise InputError(f"{name} has fewer than two tokens: there is nothing to predict")
    return PackedRows(np.memmap(token_file, np.uint32, "r"), seq_len)
