"""From the nodes' trained tensors to plain Hugging Face and PEFT folders, one stage at a time."""

from __future__ import annotations

import copy
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig

from hecopipe.errors import PeerError
from hecopipe.model.anatomy import Anatomy, skeleton
from hecopipe.model.config import model_class
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import adapter_key, add_lora, lora_config, lora_targets
from hecopipe.plan import Plan, Segment
from hecopipe.spec import TrainSpec

_WEIGHTS = "model.safetensors"


def export_model(
    base: Path,
    config: PreTrainedConfig,
    anatomy: Anatomy,
    spec: TrainSpec,
    plan: Plan,
    trained: Mapping[str, Path],
    out: Path,
) -> None:
    """Write one shard per node. `trained` has each node's safetensors file.

    The weights stay fp32: a narrower type would round much of a small update away.
    """
    out.mkdir(parents=True)
    count = len(plan.nodes)
    weight_map: dict[str, str] = {}
    for number, node in enumerate(plan.nodes, 1):
        segments = plan.segments_of(node)
        model = load_segments(base, config, anatomy, segments, torch.device("cpu"))
        tuner = None if spec.full else add_lora(model, anatomy, spec)
        _put_trained(model, anatomy, segments, trained[node])
        if tuner is not None:
            model = tuner.merge_and_unload()
        shard = out / (f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else _WEIGHTS)
        _save_shard(model, anatomy, segments, shard)
        with safe_open(shard, "pt") as saved:
            weight_map |= dict.fromkeys(saved.keys(), shard.name)
    if count > 1:
        size = sum(shard.stat().st_size for shard in out.iterdir())
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (out / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2))

    config = copy.deepcopy(config)
    config.dtype, config.architectures = torch.float32, [model_class(config).__name__]
    config.save_pretrained(out)
    if (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", out / "generation_config.json")


def export_adapter(
    base_name: str,
    config: PreTrainedConfig,
    anatomy: Anatomy,
    spec: TrainSpec,
    trained: Mapping[str, Path],
    out: Path,
) -> None:
    model = skeleton(config)
    targets = lora_targets(model, anatomy)
    # PEFT matches by suffix. Short names are the custom, where they match nothing else.
    short = {path.rpartition(".")[2] for path in targets}
    matched = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in short]
    settings = lora_config(model, sorted(short) if matched == targets else targets, spec)
    settings.base_model_name_or_path, settings.inference_mode = base_name, True
    settings.save_pretrained(str(out))
    tensors = {
        adapter_key(name): tensor
        for path in trained.values()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})


def _put_trained(model: Any, anatomy: Anatomy, segments: list[Segment], path: Path) -> None:
    with safe_open(path, "pt") as trained:
        sent = set(trained.keys())
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and anatomy.uses(segments, name):
                if name not in sent or trained.get_slice(name).get_shape() != [*parameter.shape]:
                    raise PeerError(f"node {segments[0].node} did not send its {name}")
                parameter.data = trained.get_tensor(name)


def _save_shard(model: Any, anatomy: Anatomy, segments: list[Segment], shard: Path) -> None:
    """Through save_pretrained, which gives the weights the names that they have on the hub."""
    own = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if anatomy.uses(segments, name) and name not in anatomy.aliases
    }
    if not own:
        save_file({}, shard, metadata={"format": "pt"})
        return
    # It is copied as a file; here transformers would refuse settings that it had let in.
    model.generation_config = type(model.generation_config)()
    with tempfile.TemporaryDirectory(dir=shard.parent) as folder:
        model.save_pretrained(folder, state_dict=own, max_shard_size=2**60)
        Path(folder, _WEIGHTS).replace(shard)
