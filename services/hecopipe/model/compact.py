"""Frozen weights that stay in 16 or 8 bits, and look like fp32 to the model.

Each is widened only while an operation uses it, and a block of rows at a time. Autograd saves the
compact tensor, so nothing wide is kept for the backward pass. bitsandbytes would do the 8 bits, but
its arm64 wheels do not run on a Jetson.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten: Any = torch.ops.aten

FORMS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_VALUES_AT_ONCE = 1 << 20


class Compact(torch.Tensor):
    """A frozen weight that is stored in bf16, fp16 or int8, and is widened for each operation."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    stored: torch.Tensor
    scales: torch.Tensor | None  # one per row, for int8
    is_transposed: bool

    def __new__(
        cls,
        stored: torch.Tensor,
        scales: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        is_transposed: bool = False,
    ) -> Compact:
        shown = stored.t() if is_transposed else stored
        self: Compact = torch.Tensor._make_wrapper_subclass(
            cls, shown.shape, strides=shown.stride(), dtype=dtype, device=stored.device
        )
        self.stored, self.scales, self.is_transposed = stored, scales, is_transposed
        return self

    @classmethod
    def of(cls, weight: torch.Tensor, form: torch.dtype, device: torch.device) -> Compact:
        if form is not torch.int8:
            return cls(weight.to(device, form))
        stored = torch.empty(weight.shape, dtype=form, device=device)
        scales = torch.empty((*weight.shape[:-1], 1), device=device)
        for rows in _row_blocks(weight):
            block = weight[rows].to(device, torch.float32)
            scales[rows] = block.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            stored[rows] = (block / scales[rows]).round()
        return cls(stored, scales)

    def rows(self, which: slice | torch.Tensor) -> torch.Tensor:
        """Return those rows of the stored matrix, converted to this tensor's dtype."""
        if self.scales is None:
            return self.stored[which].to(self.dtype)
        return (self.stored[which] * self.scales[which]).to(self.dtype)

    def widened(self) -> torch.Tensor:
        return self.rows(slice(None)).t() if self.is_transposed else self.rows(slice(None))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Compact({tuple(self.shape)}, {self.stored.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, last, kwargs = args[0], args[-1], kwargs or {}
        if isinstance(first, Compact):
            parts = first.stored, first.scales
            keeps_device = kwargs.get("device") in (None, first.device)
            if operation in (aten.detach.default, aten._to_copy.default) and keeps_device:
                return Compact(*parts, kwargs.get("dtype") or first.dtype, first.is_transposed)
            if operation is aten.t.default:
                return Compact(*parts, first.dtype, not first.is_transposed)
            if operation is aten.embedding.default and not first.is_transposed:
                return first.rows(args[1])
        elif isinstance(last, Compact) and not kwargs:
            if operation is aten.mm.default:
                return _matmul(first, last)
            if operation is aten.addmm.default:
                return _matmul(args[1], last).add_(first)
        args, kwargs = tree_map_only(Compact, Compact.widened, (args, kwargs))
        return operation(*args, **kwargs)


def stored_bytes(weight: torch.Tensor) -> int:
    return (weight.stored if isinstance(weight, Compact) else weight).nbytes


def _matmul(inputs: torch.Tensor, weight: Compact) -> torch.Tensor:
    if weight.dtype == weight.stored.dtype:
        return inputs @ weight.widened()
    blocks = _row_blocks(weight.stored)
    if weight.is_transposed:
        return torch.cat([inputs @ weight.rows(rows).t() for rows in blocks], 1)
    total = inputs.new_zeros((len(inputs), weight.shape[1]), dtype=torch.float32)
    for rows in blocks:
        total += inputs[:, rows] @ weight.rows(rows)
    return total.to(inputs.dtype)


def _row_blocks(matrix: torch.Tensor) -> Iterator[slice]:
    at_once = _VALUES_AT_ONCE * (16 if matrix.is_cuda else 1)  # a CPU's block fits its cache
    count = max(1, at_once * len(matrix) // matrix.numel())
    return (slice(start, start + count) for start in range(0, len(matrix), count))
