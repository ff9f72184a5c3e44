"""Exporting the nodes' trained tensors: as a PEFT adapter, or as a whole model, layer by layer."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig

from hecopipe.core import machine
from hecopipe.core.errors import PeerError
from hecopipe.model.experts import expert_weights, fused_experts
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import (
    ALPHA_PER_RANK,
    adapter_key,
    adapter_skeleton,
    lora_config,
    lora_targets,
)
from hecopipe.model.merging import ADAPTER_FILE, Merge, rounding_loses
from hecopipe.model.stored_changes import find_changes, token_rows_key
from hecopipe.model.structure import TOKEN_ROWS, ModelStructure, count_weights, skeleton
from hecopipe.model.token_rows import base_rows
from hecopipe.schema.plan import Plan, Segment, Weights
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.weight_files import shard_name, stored_tensors, write_index, write_tensors

_SHARD_VALUES = 32_000_000


def export_model(
    base: Path,
    config: PreTrainedConfig,
    structure: ModelStructure,
    plan: Plan,
    trained: Mapping[str, Path],
    out: Path,
) -> None:
    """Write the weights of a `--full` run in fp32, since less would round a small update away.

    `trained` maps each node to its safetensors file; without any, the base is written.
    A multimodal model's other parts are copied.
    """
    out.mkdir(parents=True)
    weights = count_weights(config, structure)
    shards = [shard for node in plan.nodes for shard in _shards(plan.segments_of(node), weights)]
    others = [each for each in stored_tensors(base) if not structure.is_text(each.name)]
    count = len(shards) + bool(others)
    for number, segments in enumerate(shards, 1):
        model = load_segments(base, config, structure, segments, torch.device("cpu"))
        if trained:
            _load_trained(model, structure, segments, trained[segments[0].node])
        _save_shard(model, structure, segments, out / shard_name(number, count))
        del model
        gc.collect()
        machine.trim_heap()
    if others:
        write_tensors(others, out / shard_name(count, count))
    if count > 1:
        write_index(out)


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
    base: Path,
    reference: ModelRef,
    config: PreTrainedConfig,
    structure: ModelStructure,
    spec: TrainSpec,
    trained: Mapping[str, Path],
    out: Path,
) -> Merge:
    """Write a LoRA run's adapter, and return how to merge it."""
    sent = {name: each for path in trained.values() for name, each in load_file(path).items()}
    tensors, settings = {}, _peft_settings(skeleton(config), structure, spec)
    for name, parameter in adapter_skeleton(config, structure, spec).named_parameters():
        if not parameter.requires_grad:
            continue
        if name not in sent or sent[name].shape != parameter.shape:
            raise PeerError(f"no node has sent its {name}")
        if name.endswith(TOKEN_ROWS):
            rows = sent[name] + base_rows(base, config, structure, spec.trained_tokens)
            settings.trainable_token_indices = {structure.head_owner: list(spec.trained_tokens)}
            for path in {structure.head_owner, structure.head_path}:
                tensors[token_rows_key(path)] = rows.clone()
        else:
            tensors[adapter_key(name)] = sent[name]
    settings.base_model_name_or_path, settings.revision = reference.name, reference.revision or None
    settings.save_pretrained(str(out))
    save_file(tensors, out / ADAPTER_FILE, metadata={"format": "pt"})
    merge = Merge(reference, find_changes(base, config, structure, spec), ALPHA_PER_RANK)
    return replace(merge, widens=spec.codec == "fp32" or rounding_loses(merge, base, out))


def _peft_settings(model: Any, structure: ModelStructure, spec: TrainSpec) -> Any:
    targets = lora_targets(model, structure)
    # PEFT matches by suffix. Short names are conventional, where they match nothing else.
    short = {path.rpartition(".")[2] for path in targets}
    named = (*model.named_modules(), *model.named_parameters())  # fused experts are parameters
    matched = [path for path, _ in named if path.rpartition(".")[2] in short]
    is_unique = matched == targets and not structure.encoders
    settings = lora_config(model, sorted(short) if is_unique else targets, spec)
    settings.inference_mode = True
    stacks = [f"{path}.{name}" for path, m in fused_experts(model) for name in expert_weights(m)]
    if stacks and spec.trains_experts:  # PEFT has no dropout for them
        settings.target_parameters, settings.lora_dropout = stacks, 0.0
    return settings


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
        name: tensor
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
        Path(folder, shard_name(1, 1)).replace(shard)
