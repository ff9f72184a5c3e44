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
from transformers.pytorch_utils import Conv1D

from hecopipe.core import machine
from hecopipe.core.errors import InputError, describe, is_out_of_memory
from hecopipe.model.compact import Compact
from hecopipe.model.config import model_class
from hecopipe.model.experts import expert_weights, run_experts_in_turn
from hecopipe.model.gelu import replace_gelus
from hecopipe.model.multimodal import pruned_class
from hecopipe.model.quantization import FLOATS, quantize
from hecopipe.model.quantized_files import QuantizedFiles
from hecopipe.model.structure import ModelStructure, skeleton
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
    """Load an fp32 model with weights for `segments` only: from `folder`, or else made up.

    Matrices that are stored in another `frozen` format cannot be trained. Those that the files
    hold quantized stay so, and the others are then kept as the files have them.
    """
    files = QuantizedFiles(folder) if folder else None
    frozen = stored_form(folder) if folder and files else frozen
    frozen = "fp32" if frozen == "auto" else frozen
    # Matrices read in their stored dtype are never widened, and stay memory-mapped.
    read_as = FLOATS[stored_form(folder)] if folder and frozen != "fp32" else torch.float32
    config = copy.deepcopy(config)
    held_aliases = {a: b for a, b in structure.aliases.items() if structure.holds(segments, a)}
    if not held_aliases:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    removed: dict[str, nn.Module] = {}

    def prune(model: nn.Module) -> None:
        for path, module in list(_unheld(model, "", lambda name: structure.holds(segments, name))):
            removed[path] = module
            model.set_submodule(path, nn.Module())
        for matrix in (each for each in model.parameters() if each.ndim > 1):
            matrix.data = matrix.data.to(read_as)

    kind = pruned_class(model_class(config), prune)
    if files:
        model, report = from_pretrained(kind, None, config, state_dict=files.state_dict(read_as))
    elif folder or frozen == "fp32":
        model, report = from_pretrained(kind, folder, config)
    else:
        model, report = from_pretrained(kind, None, config, state_dict=_zero_matrices(config))
    if folder and report["missing_keys"]:
        raise InputError(MISSING_WEIGHT.format(min(report["missing_keys"])))
    for alias, first in held_aliases.items():
        if model.get_parameter(alias) is not model.get_parameter(first):
            raise InputError(
                f"config.json ties {alias} to {first}, but the weights differ: "
                'set "tie_word_embeddings" to false'
            )
    _move(model, structure, device, frozen, files)
    if files or frozen != "fp32":
        run_experts_in_turn(model)
    for path, module in removed.items():
        model.set_submodule(path, _stubbed(module, device))
    replace_gelus(model)
    return model.eval()


def _zero_matrices(config: PreTrainedConfig) -> dict[str, torch.Tensor]:
    """Return matrices that take no memory, since a large block in fp32 may not fit the node."""
    named = skeleton(config).named_parameters()
    return {name: torch.zeros(()).expand(each.shape) for name, each in named if each.ndim > 1}


def _move(
    model: nn.Module,
    structure: ModelStructure,
    device: torch.device,
    frozen: str,
    files: QuantizedFiles | None,
) -> None:
    """Move the model to its device, and make its matrices compact, one at a time."""
    places = defaultdict(list)  # a tied weight has two
    for path, module in model.named_modules() if files or frozen != "fp32" else ():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim > 1:
                places[weight].append((path, module, name))
                setattr(module, name, None)
    model.to(device)
    while places:
        weight, owners = places.popitem()
        path, module, name = owners[0]
        form = _form_of(module, name, frozen, is_in_block=structure.block_of(path) is not None)
        if files and (stored := files.replace(f"{path}.{name}", weight.detach())):
            kept: torch.Tensor = Compact(stored.to(device))
        elif form == "fp32":
            kept = weight.detach().to(device, torch.float32).contiguous()
        else:
            kept = Compact(stored := quantize(weight.detach(), form, device))
            if weight.is_contiguous() and stored.codes.data_ptr() != weight.data_ptr():
                machine.drop_pages(weight.data_ptr(), weight.nbytes)  # or its file stays resident
        parameter = nn.Parameter(kept, requires_grad=False)
        for _, module, name in owners:
            setattr(module, name, parameter)


def _form_of(module: nn.Module, name: str, frozen: str, *, is_in_block: bool) -> str:
    """Give 4 bits only to the blocks' projections. Routers and the like are small and delicate."""
    if frozen != "int4":
        return frozen
    if not is_in_block:
        return "int8"
    is_projection = isinstance(module, nn.Linear | Conv1D) or name in expert_weights(module)
    return "int4" if is_projection else "fp32"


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
