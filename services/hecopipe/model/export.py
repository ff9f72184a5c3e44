"""Exporting the nodes' trained tensors as plain Hugging Face and PEFT folders, layer by layer."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig

from hecopipe.core import machine
from hecopipe.core.errors import PeerError
from hecopipe.model.compact import Compact
from hecopipe.model.config_files import write_config
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import KEY_PREFIX, adapter_key, add_lora, lora_config, lora_targets
from hecopipe.model.structure import TOKEN_ROWS, ModelStructure, count_weights, skeleton
from hecopipe.model.token_rows import merge_token_rows
from hecopipe.schema.plan import Plan, Segment, Weights
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.weight_files import stored_form, write_index

_WEIGHTS = "model.safetensors"
_SHARD_VALUES = 32_000_000


def export_model(
    base: Path,
    config: PreTrainedConfig,
    structure: ModelStructure,
    spec: TrainSpec,
    plan: Plan,
    trained: Mapping[str, Path],
    out: Path,
) -> torch.Tensor | None:
    """Write the merged model, and return the head's rows for `spec.trained_tokens`, if any.

    `trained` maps each node to its safetensors file. Trained weights are saved in fp32: a narrower
    type would round much of a small update away.
    """
    out.mkdir(parents=True)
    weights = count_weights(config, structure)
    shards = [shard for node in plan.nodes for shard in _shards(plan.segments_of(node), weights)]
    token_rows, head_weight = None, f"{structure.head_owner}.weight"
    for number, segments in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        has_rows = spec.trained_tokens and structure.uses(segments, head_weight)
        is_frozen = not (spec.full or has_rows) and all(s.start == s.end for s in segments)
        frozen = stored_form(base) if is_frozen else "fp32"
        model = load_segments(base, config, structure, segments, torch.device("cpu"), frozen)
        tuner = None if spec.full else add_lora(model, structure, spec)
        _load_trained(model, structure, segments, trained[segments[0].node])
        model = model if tuner is None else tuner.merge_and_unload()
        if has_rows:
            token_rows = merge_token_rows(model, structure, spec.trained_tokens)
        _save_shard(model, structure, segments, out / (name if len(shards) > 1 else _WEIGHTS))
        del model, tuner
        gc.collect()
        machine.trim_heap()
    if len(shards) > 1:
        write_index(out)
    write_config(base, config, out)
    return token_rows


def _shards(segments: list[Segment], weights: Weights) -> list[list[Segment]]:
    """Group one node's layers into shards that each take little memory."""
    layers = []
    for each in segments:
        layers += [Segment(each.node, 0, 0, embeds=True)] * each.embeds
        layers += [Segment(each.node, block, block + 1) for block in range(each.start, each.end)]
        layers += [Segment(each.node, each.end, each.end, head=True)] * each.head
    shards = [layers[:1]]
    for layer in layers[1:]:
        if weights.held([*shards[-1], layer]) > _SHARD_VALUES:
            shards.append([])
        shards[-1].append(layer)
    return shards


def export_adapter(
    base: ModelRef,
    config: PreTrainedConfig,
    structure: ModelStructure,
    spec: TrainSpec,
    trained: Mapping[str, Path],
    token_rows: torch.Tensor | None,
    out: Path,
) -> None:
    model = skeleton(config)
    targets = lora_targets(model, structure)
    # PEFT matches by suffix. Short names are conventional, where they match nothing else.
    short = {path.rpartition(".")[2] for path in targets}
    named = (*model.named_modules(), *model.named_parameters())  # fused experts are parameters
    matched = [path for path, _ in named if path.rpartition(".")[2] in short]
    settings = lora_config(model, sorted(short) if matched == targets else targets, spec)
    settings.base_model_name_or_path, settings.inference_mode = base.name, True
    settings.revision = base.revision or None
    tensors = {
        adapter_key(name): tensor
        for path in trained.values()
        for name, tensor in load_file(path).items()
        if not name.endswith(TOKEN_ROWS)
    }
    if token_rows is not None:  # PEFT stores the rows themselves, in spite of the name
        settings.trainable_token_indices = {structure.head_owner: list(spec.trained_tokens)}
        for path in {structure.head_owner, structure.head_path}:
            tensors[f"{KEY_PREFIX}{path}.token_adapter.trainable_tokens_delta"] = token_rows.clone()
    settings.save_pretrained(str(out))
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})


def _load_trained(
    model: Any, structure: ModelStructure, segments: list[Segment], path: Path
) -> None:
    with safe_open(path, "pt") as trained:
        sent = set(trained.keys())
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and structure.uses(segments, name):
                if name not in sent or trained.get_slice(name).get_shape() != [*parameter.shape]:
                    raise PeerError(f"node {segments[0].node} did not send its {name}")
                parameter.data = trained.get_tensor(name)


def _save_shard(
    model: Any, structure: ModelStructure, segments: list[Segment], shard: Path
) -> None:
    """Save a shard through `save_pretrained`, which gives weights their names on the hub."""
    own = {
        name: tensor.stored if isinstance(tensor, Compact) else tensor
        for name, tensor in model.state_dict().items()
        if structure.uses(segments, name) and name not in structure.aliases
    }
    if not own:
        save_file({}, shard, metadata={"format": "pt"})
        return
    # The generation config is copied as a file: saving it would reject settings that loaded.
    model.generation_config = type(model.generation_config)()
    with tempfile.TemporaryDirectory(dir=shard.parent) as folder:
        model.save_pretrained(folder, state_dict=own, max_shard_size=2**60)
        Path(folder, _WEIGHTS).replace(shard)
