"""Measure the codec's speed on one core or a GPU, on a real model's activations and gradients."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.codec import decode, encode
from hecopipe.codec.flows import (
    ActivationDecoder,
    ActivationEncoder,
    GradientDecoder,
    GradientEncoder,
)
from hecopipe.codec.prediction import Tokens
from hecopipe.node.process import tune_allocator
from hecopipe.schema.spec import TrainSpec


def main(
    data: Path,
    model: str = "openai-community/gpt2",
    rows: int = 2,
    tensors: int = 24,
    device: str = "cpu",
) -> None:
    """Time the codec on a flow of --tensors tensors, including the time to learn from them."""
    where = torch.device(device)
    tokens, activations, gradients = zip(
        *_middle_tensors(model, data, rows, tensors, where), strict=True
    )
    torch.set_num_threads(1)
    tune_allocator(frugal=False)
    print_header("Tensor", "Precision", "Coded", "Bits per value", "Encode, MB/s", "Decode, MB/s")
    spec = TrainSpec()
    for name, flow, is_backward in (
        ("Activations", activations, False),
        ("Gradients", gradients, True),
    ):
        bits, values = spec.target_bits(backward=is_backward), sum(t.numel() for t in flow)
        alone: tuple[Callable[..., bytes], Callable[..., torch.Tensor]] = (
            partial(_encode_alone, bits=bits, seed=1 if is_backward else None),
            lambda payload, _: decode(payload, where),
        )
        for how, (encoder, decoder) in {
            "alone": alone,
            "as a flow": _flow(bits, where, gradients, is_backward=is_backward),
        }.items():
            start = time.perf_counter()
            payloads = list(map(encoder, flow, tokens))
            middle = time.perf_counter()
            for decoded in map(decoder, payloads, tokens):
                decoded.view(-1)[0].item()  # waits for a GPU
            seconds = middle - start, time.perf_counter() - middle
            sent = f"{8 * sum(map(len, payloads)) / values:.2f}"
            speeds = (f"{4e-6 * values / each:.0f}" for each in seconds)
            print_row(*((name, bits) if how == "alone" else ("", "")), how, sent, *speeds)


def _encode_alone(tensor: torch.Tensor, _: Tokens, *, bits: float, seed: int | None) -> bytes:
    return encode(tensor, "adaptive", bits=bits, dither_seed=seed)


def _flow(
    bits: float, device: torch.device, gradients: Sequence[torch.Tensor], *, is_backward: bool
) -> tuple[Callable[..., bytes], Callable[..., torch.Tensor]]:
    """Return a flow's two ends. The encoder of activations learns from each earlier gradient."""
    steps = count()
    if is_backward:
        sender, receiver = GradientEncoder(), GradientDecoder(device)
        return (
            lambda tensor, _: sender.encode(tensor, bits, next(steps)),
            lambda payload, _: receiver.decode(payload).values,
        )
    encoder = ActivationEncoder()

    def encode_next(tensor: torch.Tensor, tokens: Tokens) -> bytes:
        encoder.sensitivity.learn_before(step := next(steps))
        encoder.sensitivity.offer(gradients[step], step)
        return encoder.encode(tensor, tokens, bits)[0]

    return encode_next, ActivationDecoder(device).decode


def _middle_tensors(
    name: str, data: Path, rows: int, count: int, device: torch.device
) -> Iterator[tuple[Tokens, torch.Tensor, torch.Tensor]]:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device)
    ids = AutoTokenizer.from_pretrained(name).encode(data.read_text("utf-8"), verbose=False)
    every_row = torch.tensor(ids).unfold(0, 128, 128)
    shuffled = torch.randperm(len(every_row), generator=torch.Generator().manual_seed(0))
    for tokens in every_row[shuffled[: rows * count]].to(device).split(rows):
        output = model(tokens, labels=tokens, output_hidden_states=True)
        hidden = output.hidden_states[len(output.hidden_states) // 2]
        yield (
            Tokens(tokens.cpu().numpy()),
            hidden.detach(),
            torch.autograd.grad(output.loss, hidden)[0],
        )


if __name__ == "__main__":
    typer.run(main)
