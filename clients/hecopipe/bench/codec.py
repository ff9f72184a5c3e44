"""The codec's speed on one core, on a real model's activations and gradients."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.codec import decode, encode
from hecopipe.spec import DEFAULT_ACTIVATION_BITS, DEFAULT_GRADIENT_BITS


def main(data: Path, model: str = "openai-community/gpt2", rows: int = 2) -> None:
    activation, gradient = _middle_tensors(model, data, rows)
    torch.set_num_threads(1)
    cases: dict[str, Callable[[], bytes]] = {}
    for bits in (DEFAULT_ACTIVATION_BITS, 8):
        cases[f"activations at {bits}"] = partial(encode, activation, "adaptive", bits=bits)
    for bits in (1, DEFAULT_GRADIENT_BITS):
        cases[f"gradients at {bits}"] = partial(
            encode, gradient, "adaptive", bits=bits, dither_seed=1
        )
    cases["activations in int8"] = partial(encode, activation, "int8")

    megabytes = activation.numel() * 4 / 1e6
    print_header("Tensor", "Bits per value", "Encode, MB/s", "Decode, MB/s")
    for name, work in cases.items():
        payload = work()
        speeds = (megabytes / _seconds(each) for each in (work, partial(decode, payload)))
        print_row(
            name, f"{8 * len(payload) / activation.numel():.2f}", *map("{:.0f}".format, speeds)
        )


def _middle_tensors(name: str, data: Path, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name).encode(
        data.read_text("utf-8")[:20_000], verbose=False
    )
    tokens = torch.tensor(ids[: rows * 128]).view(rows, 128)
    output = model(tokens, labels=tokens, output_hidden_states=True)
    hidden = output.hidden_states[len(output.hidden_states) // 2]
    return hidden.detach(), torch.autograd.grad(output.loss, hidden)[0]


def _seconds(work: Callable[[], object]) -> float:
    return timeit.timeit(work, number=200) / 200


if __name__ == "__main__":
    typer.run(main)
