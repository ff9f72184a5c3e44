"""The language model inside a multimodal one.

The model keeps its own class, so that its weights and its adapter keep their names. Only its
encoders of pictures and sound are left out, which a forward pass over text never calls.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


@cache
def text_only_class(base: Any) -> Any:
    def prune(model: Any) -> None:
        for name in encoders_of(model):
            setattr(model.base_model, name, nn.Identity())

    return pruned_class(base, prune)


def encoders_of(model: Any) -> list[str]:
    """Return the names of the modules that stand beside the language model."""
    children = dict(model.base_model.named_children())
    if (decoder := model.get_decoder()) not in children.values():
        return []
    kept = decoder, model.get_output_embeddings()
    return [name for name, child in children.items() if child not in kept]


def pruned_class(base: Any, prune: Callable[[Any], None]) -> Any:
    """Return a subclass that calls `prune` on each new model, before its weights are loaded."""

    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        prune(self)

    # transformers picks its renaming rules by a class's name and module.
    return type(base.__name__, (base,), {"__init__": init, "__module__": base.__module__})
