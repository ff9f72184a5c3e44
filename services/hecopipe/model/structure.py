"""Where a model's blocks are, and which weights come before and after them."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hecopipe.model.config import model_class, tiny_copy
from hecopipe.model.experts import count_expert_adapters
from hecopipe.model.multimodal import encoders_of, is_multimodal
from hecopipe.schema.plan import Segment, Weights

# A copy that is not shrunk is still cheap below this many parameters.
_SMALL_PARAMETERS = 400_000_000
# A trained parameter that belongs with its module's `weight`: see token_rows.py.
TOKEN_ROWS = "token_rows"


@dataclass(frozen=True)
class ModelStructure:
    blocks_path: str
    blocks: int
    block_outputs: int  # values that a block returns, hidden state first; 0 for a bare tensor
    before_blocks: frozenset[str]  # the weights that run ahead of the first block
    aliases: dict[str, str]  # maps each further name of a shared parameter to its first name
    head_path: str = ""  # of the layer that gives the logits, if that is a linear one
    has_plain_head: bool = False  # its output is the logits, with no bias, scale or cap
    encoders: tuple[str, ...] = ()  # the names of a multimodal model's modules that are left out

    @property
    def head_owner(self) -> str:
        """The path of the module that holds the head's weight under its first name."""
        weight = f"{self.head_path}.weight"
        return self.aliases.get(weight, weight).removesuffix(".weight")

    def block_of(self, name: str) -> int | None:
        prefix = self.blocks_path + "."
        return int(name.removeprefix(prefix).split(".")[0]) if name.startswith(prefix) else None

    def layer_of(self, name: str) -> str:
        """Return the name of a weight's layer, which is the smallest unit that a plan can move."""
        if (block := self.block_of(name)) is not None:
            return f"block-{block:03d}"
        return "embedding" if _as_weight(name) in self.before_blocks else "head"

    def uses(self, segments: Sequence[Segment], name: str) -> bool:
        """Return whether the segments compute with the weight of that name."""
        name, block = _as_weight(name), self.block_of(name)
        if block is not None:
            return any(each.start <= block < each.end for each in segments)
        return any(each.embeds if name in self.before_blocks else each.head for each in segments)

    def holds(self, segments: Sequence[Segment], name: str) -> bool:
        """Return whether the segments use the weight under any of its names."""
        first = self.aliases.get(name := _as_weight(name), name)
        others = (alias for alias, target in self.aliases.items() if target == first)
        return any(self.uses(segments, each) for each in (first, *others))

    def is_text(self, stored_name: str) -> bool:
        """Return whether a tensor in the model's files is the language model's.

        Qwen3.5 also stores `mtp`, a draft model that transformers does not load.
        """
        return {"mtp", *self.encoders}.isdisjoint(stored_name.split("."))

    def is_tied(self, name: str) -> bool:
        return _as_weight(name) in self.tied_ends

    @property
    def tied_ends(self) -> list[str]:
        """The names of the parameters that both the embedding and the head use."""
        before = self.before_blocks
        return sorted({b for a, b in self.aliases.items() if (a in before) != (b in before)})


def _as_weight(name: str) -> str:
    return name.replace(f".{TOKEN_ROWS}", ".weight")


def skeleton(config: PreTrainedConfig) -> Any:
    """Return the model on the meta device, with no memory behind its weights."""
    with torch.device("meta"):
        return model_class(config)._from_config(copy.deepcopy(config))


def count_weights(config: PreTrainedConfig, structure: ModelStructure) -> Weights:
    model = skeleton(config)
    named = dict(model.named_parameters(remove_duplicate=False))
    sizes = {name: each.numel() for name, each in named.items()}
    in_blocks = (each for name, each in named.items() if structure.block_of(name) is not None)
    adapter = sum(sum(each.shape) for each in in_blocks if each.ndim == 2)

    def used_by(segment: Segment) -> int:
        return sum(size for name, size in sizes.items() if structure.uses([segment], name))

    return Weights(
        blocks=structure.blocks,
        width=config.get_text_config().hidden_size,
        embedding=used_by(Segment("", 0, 0, embeds=True)),
        block=used_by(Segment("", 0, structure.blocks)) // structure.blocks,
        head=used_by(Segment("", 0, 0, head=True)),
        tied=sum(sizes[name] for name in structure.tied_ends),
        vocabulary=config.get_text_config().vocab_size,
        adapter=(adapter + count_expert_adapters(model)) // structure.blocks,
    )


def tiny_model(config: PreTrainedConfig) -> Any:
    """Return a small model of the same architecture and depth, with seeded random weights."""
    try:
        return _checked_model(tiny_copy(config), config)
    except Exception:
        # Some architectures tie other settings to the width. Keep it, if that is affordable.
        wide = tiny_copy(config, fewer_heads=False)
        if skeleton(wide).num_parameters() > _SMALL_PARAMETERS:
            raise
        return _checked_model(wide, config)


def _checked_model(small: PreTrainedConfig, original: PreTrainedConfig) -> Any:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        if is_multimodal(small):  # this way its encoders are never given memory
            build = partial(model_class(small).from_pretrained, None, state_dict={})
        else:
            build = model_class(small)._from_config
        model = build(config=small, dtype=torch.float32).eval()
        model(input_ids=torch.full((1, 4), 2), use_cache=False)
    # Some layers exist only for some sizes, and what is learnt from the copy must hold for them.
    if different := _kinds_of_weight(model) ^ _kinds_of_weight(skeleton(original)):
        raise ValueError(f"a small copy of it differs in {min(different)}")
    return model


def _kinds_of_weight(model: nn.Module) -> set[str]:
    return {re.sub(r"\.\d+\.", ".N.", name) for name, _ in model.named_parameters()}


def find_structure(model: Any) -> ModelStructure:
    """Find the block list, then watch a forward pass to see what runs ahead of it."""
    count = model.config.get_text_config().num_hidden_layers
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    }
    if not lists:
        raise ValueError(f"it has no list of {count} blocks")
    # Blocks may hold lists of their own, such as experts.
    blocks_path = min(lists, key=lambda path: path.count("."))
    first_block = lists[blocks_path][0]

    started: list[nn.Module] = []
    outputs: list[Any] = []
    hooks = [m.register_forward_pre_hook(lambda m, _: started.append(m)) for m in model.modules()]
    hooks.append(first_block.register_forward_hook(lambda _, __, output: outputs.append(output)))
    with torch.no_grad():
        model(input_ids=torch.full((1, 4), 2), use_cache=False)
    for hook in hooks:
        hook.remove()

    early = set(started[: started.index(first_block)])
    before_blocks = frozenset(
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if module in early
        for name in module.state_dict()
        if "." not in name
    )
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    aliases = {alias: first for first, *rest in names.values() for alias in rest}
    block_outputs = 0 if isinstance(outputs[0], torch.Tensor) else len(outputs[0])
    head = model.get_output_embeddings()
    heads = (path for path, m in model.named_modules() if m is head and isinstance(m, nn.Linear))
    head_path = next(heads, "")
    is_plain = bool(head_path) and head.bias is None and _passes_on_logits(model, head)
    encoders = tuple(encoders_of(model)) if is_multimodal(model.config) else ()
    return ModelStructure(
        blocks_path, count, block_outputs, before_blocks, aliases, head_path, is_plain, encoders
    )


@torch.no_grad()
def _passes_on_logits(model: Any, head: nn.Module) -> bool:
    """Return whether the model leaves the head's output as it is, however large that is."""
    probe = torch.linspace(-500, 500, 4 * model.config.get_text_config().vocab_size).view(1, 4, -1)
    with head.register_forward_hook(lambda *_: probe.clone()):
        logits = model(input_ids=torch.full((1, 4), 2), use_cache=False).logits
    return type(head) is nn.Linear and torch.equal(logits, probe)
