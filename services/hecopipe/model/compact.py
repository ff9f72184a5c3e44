"""Frozen weights that stay in 16, 8 or 4 bits, and look like fp32 to the model.

Each is widened only while an operation uses it, and a block of rows at a time. Autograd saves the
compact tensor, so nothing wide is kept for the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hecopipe.model.quantization import Quantized

aten: Any = torch.ops.aten


class Compact(torch.Tensor):
    """A frozen weight that is stored in fewer bits, and is widened for each operation."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    stored: Quantized
    is_transposed: bool

    def __new__(
        cls, stored: Quantized, dtype: torch.dtype = torch.float32, is_transposed: bool = False
    ) -> Compact:
        shown = torch.empty(stored.shape, device="meta")
        shown = shown.t() if is_transposed else shown
        self: Compact = torch.Tensor._make_wrapper_subclass(
            cls, shown.shape, strides=shown.stride(), dtype=dtype, device=stored.codes.device
        )
        self.stored, self.is_transposed = stored, is_transposed
        return self

    def rows(self, which: slice | torch.Tensor) -> torch.Tensor:
        """Return those rows of the stored matrix, converted to this tensor's dtype."""
        return self.stored.rows(which, self.dtype)

    def widened(self) -> torch.Tensor:
        return self.rows(slice(None)).t() if self.is_transposed else self.rows(slice(None))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Compact({tuple(self.shape)}, {self.stored.codes.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, last, kwargs = args[0], args[-1], kwargs or {}
        if isinstance(first, Compact):
            keeps_device = kwargs.get("device") in (None, first.device)
            if operation in (aten.detach.default, aten._to_copy.default) and keeps_device:
                return Compact(
                    first.stored, kwargs.get("dtype") or first.dtype, first.is_transposed
                )
            if operation is aten.t.default:
                return Compact(first.stored, first.dtype, not first.is_transposed)
            if operation is aten.select.int and first.ndim == 3 and args[1] == 0:
                return Compact(first.stored.select(last), first.dtype)
            if operation is aten.embedding.default and not first.is_transposed:
                return first.rows(args[1])
        elif isinstance(last, Compact) and not kwargs:
            if operation is aten.mm.default:
                return _matmul(first, last)
            if operation is aten.addmm.default:
                return _matmul(args[1], last).add_(first)
        args, kwargs = tree_map_only(Compact, Compact.widened, (args, kwargs))
        return operation(*args, **kwargs)


def rows_of(weight: torch.Tensor, which: slice | torch.Tensor) -> torch.Tensor:
    return weight.rows(which) if isinstance(weight, Compact) else weight[which]


def stored_bytes(weight: torch.Tensor) -> int:
    parts = weight.stored.parts.values() if isinstance(weight, Compact) else [weight]
    return sum(each.nbytes for each in parts)


def _matmul(inputs: torch.Tensor, weight: Compact) -> torch.Tensor:
    if weight.dtype == weight.stored.codes.dtype:
        return inputs @ weight.widened()
    blocks = weight.stored.blocks(weight.dtype)
    if weight.is_transposed:
        return torch.cat([inputs @ block.t() for _, block in blocks], 1)
    total = inputs.new_zeros((len(inputs), weight.shape[1]), dtype=torch.float32)
    for rows, block in blocks:
        if block.dtype == total.dtype:
            total.addmm_(inputs[:, rows], block)
        else:
            total += inputs[:, rows] @ block
    return total.to(inputs.dtype)
