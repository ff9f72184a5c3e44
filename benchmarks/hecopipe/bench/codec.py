"""Measure the codec's speed on one core or a GPU, on a real model's activations and gradients."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.codec import Rotator, Unrotator, decode, encode
from hecopipe.node.process import tune_allocator
from hecopipe.schema.spec import DEFAULT_ACTIVATION_BITS, DEFAULT_GRADIENT_BITS


def main(
    data: Path,
    model: str = "openai-community/gpt2",
    rows: int = 2,
    tensors: int = 24,
    device: str = "cpu",
) -> None:
    """Time the codec on a flow of --tensors tensors, including the time to find rotations."""
    where = torch.device(device)
    activations, gradients = zip(*_middle_tensors(model, data, rows, tensors, where), strict=True)
    torch.set_num_threads(1)
    tune_allocator(frugal=False)
    print_header(
        "Tensor", "Precision", "Rotation", "Bits per value", "Encode, MB/s", "Decode, MB/s"
    )
    for name, flow, bits, seed in (
        ("Activations", activations, DEFAULT_ACTIVATION_BITS, None),
        ("Gradients", gradients, DEFAULT_GRADIENT_BITS, 1),
    ):
        values = sum(tensor.numel() for tensor in flow)
        for rotator in (None, Rotator()):
            start, unrotator = time.perf_counter(), Unrotator()
            payloads = [
                encode(tensor, "adaptive", bits=bits, dither_seed=seed, rotator=rotator)
                for tensor in flow
            ]
            middle = time.perf_counter()
            for payload in payloads:
                decode(payload, where, unrotator=unrotator).view(-1)[0].item()  # waits for a GPU
            seconds = middle - start, time.perf_counter() - middle
            sent = f"{8 * sum(map(len, payloads)) / values:.2f}"
            speeds = (f"{4e-6 * values / each:.0f}" for each in seconds)
            case = ("", "", "yes") if rotator else (name, bits, "no")
            print_row(*case, sent, *speeds)


def _middle_tensors(
    name: str, data: Path, rows: int, count: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device)
    ids = AutoTokenizer.from_pretrained(name).encode(data.read_text("utf-8"), verbose=False)
    every_row = torch.tensor(ids).unfold(0, 128, 128)
    shuffled = torch.randperm(len(every_row), generator=torch.Generator().manual_seed(0))
    for tokens in every_row[shuffled[: rows * count]].to(device).split(rows):
        output = model(tokens, labels=tokens, output_hidden_states=True)
        hidden = output.hidden_states[len(output.hidden_states) // 2]
        yield hidden.detach(), torch.autograd.grad(output.loss, hidden)[0]


if __name__ == "__main__":
    typer.run(main)
