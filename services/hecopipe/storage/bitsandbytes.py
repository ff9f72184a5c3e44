"""Reading checkpoints that were published in bitsandbytes' 4 bits, without that library."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.errors import InputError
from hecopipe.storage.arrays import Floats, read_bytes, read_floats
from hecopipe.storage.weight_files import StoredTensor

_STATE = ".quant_state.bitsandbytes__"
_WAY_OUT = "use the model's unquantized release with --frozen int4, or a bitsandbytes 4-bit one"


def check_quantization(settings: Any) -> None:
    """Raise `InputError` unless this `quantization_config` is of bitsandbytes' 4 bits."""
    given = settings if isinstance(settings, dict) else {}
    method = str(given.get("quant_method", "bitsandbytes" if given else "an unnamed method"))[:40]
    if method != "bitsandbytes" or not given.get("load_in_4bit"):
        how = "bitsandbytes in 8 bits" if method == "bitsandbytes" else method
        raise InputError(f"the model's weights are quantized by {how}: {_WAY_OUT}")


@dataclass(frozen=True)
class FourBitWeight:
    """A matrix whose values are each one of 16 levels, times the scale of their block."""

    name: str
    parts: Mapping[str, StoredTensor]  # by what follows `name`
    shape: tuple[int, int]
    state: Mapping[str, Any]

    @property
    def levels(self) -> Floats:
        return read_floats(self.parts[".quant_map"])

    def codes(self) -> NDArray[np.uint8]:
        """Return two values to a byte, the first in the high bits, as (rows, columns / 2)."""
        return read_bytes(self.parts[""]).reshape(self.shape[0], -1)

    def scales(self) -> Floats:
        """Return a scale for each group of a row. Blocks that span rows become smaller groups."""
        state, (rows, columns) = self.state, self.shape
        if ".nested_absmax" in self.parts:
            scales = read_floats(self.parts[".nested_quant_map"])[read_bytes(self.parts[".absmax"])]
            outer = read_floats(self.parts[".nested_absmax"]).repeat(state["nested_blocksize"])
            scales = scales * outer[: len(scales)] + np.float32(state["nested_offset"])
        else:
            scales = read_floats(self.parts[".absmax"])
        group = math.gcd(columns, state["blocksize"])
        by_group = scales.repeat(state["blocksize"] // group)[: rows * columns // group]
        return by_group.reshape(rows, -1)

    def rows(self, start: int, end: int) -> Floats:
        codes, scales = self.codes()[start:end], self.scales()
        values = self.levels[np.stack((codes >> 4, codes & 15), axis=-1)]
        grouped = values.reshape(len(codes), scales.shape[1], -1) * scales[start:end, :, None]
        return grouped.reshape(len(codes), -1)


def split_four_bit(
    tensors: Iterable[StoredTensor],
) -> tuple[list[StoredTensor], list[FourBitWeight]]:
    """Return the plain tensors, and the 4-bit weights that the other tensors make up."""
    plain, weights = {each.name: each for each in tensors}, []
    for key in [key for key in plain if _STATE in key]:
        name, state = key.partition(_STATE)[0], plain.pop(key)
        endings = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
        parts = {end: plain.pop(name + end) for end in endings if name + end in plain}
        try:
            weights.append(_checked(name, parts, json.loads(read_bytes(state).tobytes())))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"the model's 4-bit {name} cannot be read: {_WAY_OUT}") from None
    return list(plain.values()), weights


def _checked(name: str, parts: Mapping[str, StoredTensor], state: Any) -> FourBitWeight:
    rows, columns = map(int, state["shape"])
    if not (rows > 0 < columns and 0 < state["blocksize"] <= 4096) or columns % 2:
        raise ValueError(name)
    counts = {"": rows * columns // 2, ".quant_map": 16}
    counts[".absmax"] = blocks = -(-rows * columns // state["blocksize"])
    if ".nested_absmax" in parts:
        if not 0 < state["nested_blocksize"] <= 4096 or not math.isfinite(state["nested_offset"]):
            raise ValueError(name)
        counts[".nested_absmax"] = -(-blocks // state["nested_blocksize"])
        counts[".nested_quant_map"] = 256
    for end, count in counts.items():
        if count != (math.prod(parts[end].shape) if end else parts[end].size):
            raise ValueError(name)
    return FourBitWeight(name, parts, (rows, columns), state)
