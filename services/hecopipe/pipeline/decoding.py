"""Messages between the scheduler and the stages of a served model; see envelope.proto."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.errors import InputError, LimitError, describe
from hecopipe.storage.files import FileRef

MAX_REQUESTS, MAX_IDLE_SEQUENCES = 64, 16
MAX_SEQUENCES = MAX_REQUESTS + MAX_IDLE_SEQUENCES
MAX_ARRAY_BYTES = 256 << 20
CACHE_LIFE_S = 1800.0
_DTYPES = {"float32": "<f4", "int64": "<i8"}


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str
    data: bytes

    @classmethod
    def of(cls, values: NDArray[np.generic]) -> Array:
        dtype = "int64" if np.issubdtype(values.dtype, np.integer) else "float32"
        check_array_bytes(values.size * np.dtype(dtype).itemsize)
        return cls(values.shape, dtype, values.astype(_DTYPES[dtype], copy=False).tobytes())

    def values(self) -> NDArray[np.generic]:
        if self.dtype not in _DTYPES:
            raise InputError(f"an array must be float32 or int64, not {self.dtype[:20]!r}")
        kind = np.dtype(_DTYPES[self.dtype])
        if len(self.shape) > 8 or math.prod(self.shape) * kind.itemsize != len(self.data):
            wanted = f"{self.dtype} values of shape {self.shape[:8]}"
            raise InputError(f"an array's {len(self.data):,} bytes do not match {wanted}")
        return np.frombuffer(bytearray(self.data), kind).reshape(self.shape)


def check_array_bytes(count: int) -> None:
    if count > MAX_ARRAY_BYTES:
        raise LimitError(f"an array may have up to {MAX_ARRAY_BYTES >> 20} MiB: pass fewer rows")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Decode:
    sequence: int
    position: int
    tokens: tuple[int, ...]
    sampling: Sampling | None = None
    is_cached: bool = True
    payload: bytes = b""
    index: int = 0
    follows: bool = False
    draft: int = 0
    adapter: int = 0
    max_batch: int = 0


@dataclass(frozen=True)
class Adapter:
    sequence: int
    number: int
    file: FileRef


@dataclass(frozen=True)
class Call:
    """Asks one stage for its output on `inputs`, or, given `gradient`, for the inputs' gradient."""

    sequence: int
    inputs: Array
    gradient: Array | None = None
    adapter: int = 0


@dataclass(frozen=True)
class Answer:
    sequence: int
    token: int = 0
    result: Array | None = None
    has_expired: bool = False
    error: str = ""
    is_bad_input: bool = False
    index: int = 0
    accepted: int = 0

    @classmethod
    def of_error(cls, sequence: int, error: Exception, index: int = 0) -> Answer:
        is_bad_input = isinstance(error, InputError)
        return cls(sequence, index=index, error=describe(error), is_bad_input=is_bad_input)


@dataclass(frozen=True)
class Forget:
    sequence: int


Question = Decode | Call | Forget
