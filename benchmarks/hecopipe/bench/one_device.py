"""Time LoRA steps on one device: HeCoPipe with each form of frozen weights, and plain PEFT.

The systems take turns in one process, on the same random rows.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hecopipe.bench.random_models import SHAPES, write_random_llama
from hecopipe.bench.runs import print_header, print_row
from hecopipe.model import hub
from hecopipe.model.compact import stored_bytes
from hecopipe.model.config import parse_config
from hecopipe.model.device import Precision, choose_device, set_up_gpu, synchronize
from hecopipe.model.executor import StageExecutor
from hecopipe.model.structure import count_weights, find_structure, tiny_model
from hecopipe.node.process import tune_allocator
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.updates.optimizer import Optimizer

# A step on some rows, and the bytes of each frozen weight in the blocks.
System = tuple[Callable[[torch.Tensor], None], float]


def main(
    model: str = "", device: str = "auto", rows: int = 4, seq_len: int = 128, rounds: int = 3
) -> None:
    """MODEL is a name on the hub. The default is a random Llama: of 1B on a GPU, else 135M."""
    tune_allocator(frugal=False)
    on = choose_device(device).device
    model = model or ("135m" if on.type == "cpu" else "1b")
    with tempfile.TemporaryDirectory() as scratch:
        if model in SHAPES:
            write_random_llama(folder := Path(scratch), model)
        else:
            folder = hub.download(model, weights=True)
        set_up_gpu(on)
        systems = {"transformers with PEFT": _peft(folder, on)}
        systems |= {
            f"`--frozen {form}`": _ours(folder, on, form) for form in ("bf16", "int8", "int4")
        }
        tokens = torch.randint(1000, (rows, seq_len + 1), device=on)

        def timed(step: Callable[[torch.Tensor], None]) -> float:
            started = time.perf_counter()
            step(tokens)
            synchronize(on)
            return time.perf_counter() - started

        turns = [
            {name: timed(step) for name, (step, _) in systems.items()} for _ in range(rounds + 1)
        ]
    seconds = {name: statistics.median(turn[name] for turn in turns[1:]) for name in systems}
    print_header("System", "Bytes per block weight", "Seconds a step", "Times `bf16`'s")
    for name, (_, weight_bytes) in systems.items():
        share = seconds[name] / seconds["`--frozen bf16`"]
        print_row(name, f"{weight_bytes:.3f}", f"{seconds[name]:.3f}", f"{share:.2f}")


def _ours(folder: Path, device: torch.device, frozen: str) -> System:
    config, spec = (
        parse_config((folder / "config.json").read_text()),
        TrainSpec.model_validate({"frozen": frozen}),
    )
    structure = find_structure(tiny_model(config))
    (whole,) = Plan.whole(structure.blocks).segments
    executor = StageExecutor.load(folder, config, structure, [whole], spec, device)
    optimizer = Optimizer(named := dict(executor.model.named_parameters()), spec)

    def step(tokens: torch.Tensor) -> None:
        activations = executor.forward(whole, tokens[:, :-1], trains=True)
        executor.loss(activations, tokens[:, 1:].tolist(), 1 / tokens[:, 1:].numel())
        executor.backward(activations)
        optimizer.step(spec.peak_lr, optimizer.grad_square() ** 0.5)

    in_blocks = (each for name, each in named.items() if structure.block_of(name) is not None)
    size = sum(stored_bytes(each) for each in in_blocks if not each.requires_grad)
    return step, size / count_weights(config, structure).block / structure.blocks


def _peft(folder: Path, device: torch.device) -> System:
    """In bf16 where the device has it, and otherwise in fp32, as HeCoPipe computes."""
    spec = TrainSpec()
    dtype = torch.bfloat16 if Precision.for_training(device, spec).bf16 else torch.float32
    base: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    settings = LoraConfig(r=spec.rank, lora_alpha=2 * spec.rank, target_modules="all-linear")
    model = get_peft_model(base.to(device), settings)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, spec.peak_lr, fused=True)

    def step(tokens: torch.Tensor) -> None:
        model(input_ids=tokens[:, :-1], labels=tokens[:, :-1], use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, spec.clip_norm)
        optimizer.step()
        optimizer.zero_grad()

    return step, dtype.itemsize


if __name__ == "__main__":
    typer.run(main)
