"""Loading only some segments' weights.

This goes through `from_pretrained`, because names in a safetensors file need not be module names.
The class that it builds has the other modules removed. They are put back afterwards as stubs, so
that the model's own forward still finds every attribute, and every name stays global.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError, describe, is_out_of_memory
from hecopipe.model.compact import FORMS, Compact
from hecopipe.model.config import model_class
from hecopipe.model.gelu import replace_gelus
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Segment
from hecopipe.storage.weight_files import stored_form

MISSING_WEIGHT = "the model's files lack the weight {}: download or copy the model again"


def from_pretrained(kind: Any, folder: Path | None, config: Any, **options: Any) -> Any:
    """Load a model class in fp32, never from a pickle. Return it and its loading report."""
    source: dict[str, Any] = {"use_safetensors": True} if folder else {"state_dict": {}}
    try:
        return kind.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **source | options
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"the model's weights do not load: {describe(error)}") from error


def load_segments(
    folder: Path | None,
    config: PreTrainedConfig,
    structure: ModelStructure,
    segments: Sequence[Segment],
    device: torch.device,
    frozen: str = "fp32",
) -> Any:
    """Load an fp32 model with weights for `segments` only: from `folder`, or else random.

    Matrices that are stored in another `frozen` format cannot be trained.
    """
    form = FORMS.get(frozen, torch.float32)
    # Matrices read in their stored dtype are never widened, and stay memory-mapped.
    read_as = FORMS[stored_form(folder)] if folder and form != torch.float32 else torch.float32
    config = copy.deepcopy(config)
    held_aliases = {a: b for a, b in structure.aliases.items() if structure.holds(segments, a)}
    if not held_aliases:
        config.tie_word_embeddings = False
    removed: dict[str, nn.Module] = {}

    def prune(model: nn.Module) -> None:
        for path, module in list(_unheld(model, "", lambda name: structure.holds(segments, name))):
            removed[path] = module
            model.set_submodule(path, nn.Module())
        for matrix in (each for each in model.parameters() if each.ndim > 1):
            matrix.data = matrix.data.to(read_as)

    model, report = from_pretrained(_pruned_class(model_class(config), prune), folder, config)
    if folder and report["missing_keys"]:
        raise InputError(MISSING_WEIGHT.format(min(report["missing_keys"])))
    for alias, first in held_aliases.items():
        if model.get_parameter(alias) is not model.get_parameter(first):
            raise InputError(
                f"config.json ties {alias} to {first}, but the weights differ: "
                'set "tie_word_embeddings" to false'
            )
    _move(model, device, form)
    for path, module in removed.items():
        model.set_submodule(path, _stubbed(module, device))
    replace_gelus(model)
    return model.eval()


def _move(model: nn.Module, device: torch.device, form: torch.dtype) -> None:
    places = defaultdict(list)  # a tied weight has two
    for module in model.modules() if form != torch.float32 else ():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim > 1:
                places[weight].append((module, name))
                setattr(module, name, None)
    model.to(device)
    while places:
        weight, owners = places.popitem()
        compact = nn.Parameter(Compact.of(weight.detach(), form, device), requires_grad=False)
        for module, name in owners:
            setattr(module, name, compact)


def _pruned_class(base: Any, prune: Callable[[nn.Module], None]) -> Any:
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        prune(self)

    # transformers picks its renaming rules by a class's name and module.
    return type(base.__name__, (base,), {"__init__": init, "__module__": base.__module__})


def _unheld(
    parent: nn.Module, prefix: str, is_held: Callable[[str], bool]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the largest modules none of whose weights is held. Module lists keep their length."""
    for name, child in parent.named_children():
        path = prefix + name
        weights = [each for each, _ in child.named_parameters(path, remove_duplicate=False)]
        if weights and not any(map(is_held, weights)) and not isinstance(child, nn.ModuleList):
            yield path, child
        else:
            yield from _unheld(child, path + ".", is_held)


def _stubbed(module: nn.Module, device: torch.device) -> nn.Module:
    """Replace each weight with a plain attribute of its shape that is a view of a single zero."""
    for each in module.modules():
        weights = [*each.named_parameters(recurse=False), *each.named_buffers(recurse=False)]
        for name, weight in weights:
            delattr(each, name)
            zero = torch.zeros((), dtype=weight.dtype, device=device)
            setattr(each, name, zero.expand(weight.shape))
    return module
