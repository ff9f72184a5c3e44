"""A KV cache through which sequences of unlike lengths run as one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import Cache, CacheLayerMixin


@dataclass(eq=False)
class CachedRow:
    """One sequence's keys and values, by block. Lowering `length` drops its last tokens."""

    length: int = 0
    blocks: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


class BatchCache(Cache):
    """Stands for some rows' caches during one forward pass, and adds its tokens to them.

    Shorter rows are padded on the left, one block at a time. A block with a sliding window keeps
    all tokens and leaves the window to the mask, so that any row can be cut back to a prefix.
    """

    def __init__(self, rows: Sequence[CachedRow], blocks: int) -> None:
        self._lengths = [row.length for row in rows]
        super().__init__(layers=[_Layer(block, rows, self._lengths) for block in range(blocks)])

    def padding(self, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
        """Return the model's inputs that hide the padding, for `tokens` new ones in each row."""
        if (longest := max(self._lengths)) == min(self._lengths):
            return {}
        lengths = torch.tensor(self._lengths, device=device).unsqueeze(1)
        positions = torch.arange(-longest, tokens, device=device) + lengths
        return {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, longest:]}


class _Layer(CacheLayerMixin):
    is_sliding = False

    def __init__(self, block: int, rows: Sequence[CachedRow], lengths: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._block, self._rows, self._lengths = block, rows, lengths

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for index, (row, length) in enumerate(zip(self._rows, self._lengths, strict=True)):
            new = key_states[index : index + 1], value_states[index : index + 1]
            keys, values = (
                torch.cat([old[..., :length, :], each], dim=-2)
                for old, each in zip(row.blocks.get(self._block, new), new, strict=True)
            )
            row.blocks[self._block] = keys, values
        held = [row.blocks[self._block] for row in self._rows]
        if len(held) == 1:
            return held[0]
        gaps = [(0, 0, self.get_seq_length() - length, 0) for length in self._lengths]
        keys, values = (torch.cat(list(map(pad, each, gaps))) for each in zip(*held, strict=True))
        return keys, values

    def get_seq_length(self) -> int:
        return max(self._lengths)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Do nothing, since the rows hold the tensors."""
