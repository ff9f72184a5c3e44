"""Running a range of a model's blocks.

Calling the blocks directly gets masks, positions and scaling wrong in ways that differ by
architecture. So the model's own forward always runs, and a wrapper on each block decides what that
block does: pass its input on, substitute the received hidden state, compute, or exit early.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from hecopipe.core.seeds import derive_seed
from hecopipe.model.kv_cache import BatchCache
from hecopipe.model.structure import ModelStructure


class _EarlyExit(BaseException):
    """Carries a hidden state out of the model's forward, past any `except Exception`."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


@dataclass(frozen=True)
class _Run:
    start: int
    end: int
    received: torch.Tensor | None
    dropout_seed: int | None = None
    cache: Any = None  # a KV cache; the inputs follow the tokens that it holds
    to_logits: bool = False
    to_head: bool = False  # stop at the head's input


class CutModel:
    """Runs a model between two cuts. Cut b is block b's input; the last is the final output."""

    def __init__(self, model: Any, structure: ModelStructure, *, recomputes: bool = False) -> None:
        self.model, self.structure, self._recomputes = model, structure, recomputes
        self._run = _Run(0, structure.blocks, None, to_logits=True)
        # transformers has renamed it, and drops the old name in 5.40.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if is_renamed else "past_key_values"
        for index, block in enumerate(model.get_submodule(structure.blocks_path)):
            block.forward = partial(self._run_block, index, block.forward)
        if structure.has_plain_head:
            model.get_submodule(structure.head_path).register_forward_pre_hook(self._before_head)

    def hidden(
        self,
        inputs: torch.Tensor,
        start: int,
        end: int,
        dropout_seed: int | None = None,
        cache: Any = None,
    ) -> torch.Tensor:
        """Return the hidden state at cut `end`, from token IDs or the hidden state at `start`."""
        received = inputs if inputs.is_floating_point() else None
        if received is not None and start == end:
            return received
        try:
            self._forward(inputs, _Run(start, end, received, dropout_seed, cache))
        except _EarlyExit as early_exit:
            if cache is not None:
                # Positions and masks are read off some layer's length, perhaps another stage's.
                filler = torch.zeros((len(inputs), 1, inputs.shape[1], 1), device=inputs.device)
                for block in (*range(start), *range(end, self.structure.blocks)):
                    if isinstance(cache.layers[block], DynamicLayer):  # not a recurrent layer
                        cache.update(filler, filler, block)
                    elif hasattr(cache.layers[block], "cumulative_length_linear"):
                        cache.layers[block].cumulative_length_linear += inputs.shape[1]
            return early_exit.hidden
        raise RuntimeError(f"the model's forward never reached block {end}")

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return (tokens, vocabulary) logits for (tokens, channels) states of the last cut."""
        last = self.structure.blocks
        rows = hidden.unsqueeze(1)  # one token to a row, so that no context limit applies
        return self._forward(rows, _Run(last, last, rows, to_logits=True)).squeeze(1)

    def head_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return what a plain head would multiply by its weight, for states as in `logits`."""
        last, rows = self.structure.blocks, hidden.unsqueeze(1)
        try:
            self._forward(rows, _Run(last, last, rows, to_logits=True, to_head=True))
        except _EarlyExit as early_exit:
            return early_exit.hidden.squeeze(1)
        raise RuntimeError("the model's forward never reached its head")

    def _before_head(self, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if self._run.to_head:
            raise _EarlyExit(inputs[0])

    def _forward(self, inputs: torch.Tensor, run: _Run) -> torch.Tensor:
        if run.received is not None:
            inputs = torch.zeros(inputs.shape[:2], dtype=torch.long, device=inputs.device)
        idle, self._run = self._run, run
        try:
            past = {} if run.cache is None else {self._cache_keyword: run.cache}
            if isinstance(run.cache, BatchCache):
                past |= run.cache.padding(inputs.shape[1], inputs.device)
            logits: torch.Tensor = self.model(input_ids=inputs, use_cache=bool(past), **past).logits
        finally:
            self._run = idle
        return logits

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, is_last = self._run, index == self.structure.blocks - 1
        hidden = args[0] if args else kwargs["hidden_states"]
        if index < run.start:
            skipped, count = run.received if is_last else hidden, self.structure.block_outputs
            return (skipped, *[None] * (count - 1)) if count else skipped
        if index == run.end:
            raise _EarlyExit(hidden)
        if index == run.start and run.received is not None:
            if args:
                args = (run.received, *args[1:])
            else:
                kwargs["hidden_states"] = run.received
        if run.dropout_seed is not None:
            torch.manual_seed(derive_seed(run.dropout_seed, index))
        if self._recomputes and torch.is_grad_enabled():
            output = checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        else:
            output = forward(*args, **kwargs)
        if is_last and not run.to_logits:
            raise _EarlyExit(output[0] if self.structure.block_outputs else output)
        return output
