"""Files whose weights are quantized already: a stage's own layers, or bitsandbytes' checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hecopipe.core.errors import InputError
from hecopipe.model.compact import Compact
from hecopipe.model.quantization import Quantized
from hecopipe.storage.bitsandbytes import FourBitWeight, split_four_bit
from hecopipe.storage.weight_files import stored_tensors

_CODES = "/codes"


def save_quantized(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Save a compact weight as `NAME/codes`, `NAME/scales` and so on, and any other as it is."""
    flat = {name: each for name, each in tensors.items() if not isinstance(each, Compact)}
    for name, each in tensors.items():
        if isinstance(each, Compact):
            flat |= {f"{name}/{what}": part for what, part in each.stored.parts.items()}
    save_file({name: each.contiguous() for name, each in flat.items()}, path, {"format": "pt"})


class QuantizedFiles:
    """Lets transformers place a folder's tensors, with a stand-in for each quantized weight.

    A stand-in has the weight's shape, and is a view of one value whose address tells it apart.
    """

    def __init__(self, folder: Path) -> None:
        self._plain, self._four_bit = split_four_bit(stored_tensors(folder))
        self._values: list[torch.Tensor] = []  # kept, so that no other tensor gets their addresses
        self._by_address: dict[int, Callable[[], Quantized]] = {}

    def __bool__(self) -> bool:
        return bool(self._four_bit) or any(each.name.endswith(_CODES) for each in self._plain)

    def state_dict(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        files = {path: load_file(path) for path in {each.path for each in self._plain}}
        tensors = {each.name: files[each.path][each.name] for each in self._plain}
        for weight in self._four_bit:
            tensors[weight.name] = self._stand_in(weight.shape, dtype, partial(_read, weight))
        for name in [key.removesuffix(_CODES) for key in tensors if key.endswith(_CODES)]:
            scales, levels = (tensors.pop(f"{name}/{what}", None) for what in ("scales", "levels"))
            parts = partial(Quantized, tensors.pop(name + _CODES), scales, levels)
            tensors[name] = self._stand_in(parts().shape, dtype, parts)
        return tensors

    def replace(self, name: str, weight: torch.Tensor) -> Quantized | None:
        """Return the weight that a loaded parameter stands in for, if it does."""
        if read := self._by_address.get(weight.data_ptr()):
            return read()
        if weight[(0,) * weight.ndim].isnan():  # transformers has copied it into another weight
            raise InputError(
                f"the model's {name} cannot be loaded from quantized files: use its unquantized "
                "release with --frozen int4"
            )
        return None

    def _stand_in(
        self, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Quantized]
    ) -> torch.Tensor:
        value = torch.tensor(torch.nan, dtype=dtype)
        self._values.append(value)
        self._by_address[value.data_ptr()] = read
        return value.expand(shape)


def _read(weight: FourBitWeight) -> Quantized:
    return Quantized(*map(torch.from_numpy, (weight.codes(), weight.scales(), weight.levels)))
