"""Held-out loss after LoRA training at several rates, beside the lossless run."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hecopipe.bench.runs import print_header, print_row, run_training


def main(
    model: str,
    data: Path,
    rates: Annotated[list[str], typer.Argument(help="default, int8, or ACTIVATION,GRADIENT bits")],
    steps: int = 60,
    seed: int = 0,
) -> None:
    common = [
        f"--model={model}",
        f"--data={data}",
        f"--steps={steps}",
        f"--seed={seed}",
        "--lr=1e-3",
    ]
    print_header(
        "Codec", "Bits", "Mean bits", "Before", "After", "Above fp32", "Blocks", "Weights, MB"
    )
    lossless_loss = None
    split: list[str] = []
    for rate in ("fp32", *rates):
        summary = run_training(*common, *split, *_codec_options(rate))
        lossless_loss = lossless_loss or summary["eval_loss"]
        # Later runs keep the first one's cut, so that only the codec differs.
        blocks = ",".join(str(stage["blocks"]) for stage in summary["stages"])
        split = [f"--split={blocks}"]
        activations, gradients = summary["bits_per_value"].values()
        print_row(
            rate,
            f"{activations:.2f}, {gradients:.2f}",
            f"{(activations + gradients) / 2:.2f}",
            f"{summary['eval_loss_before']:.4f}",
            f"{summary['eval_loss']:.4f}",
            f"{summary['eval_loss'] - lossless_loss:+.4f}",
            blocks,
            ", ".join(f"{stage['weight_bytes'] / 1e6:.0f}" for stage in summary["stages"]),
        )


def _codec_options(rate: str) -> list[str]:
    if "," not in rate:
        return [] if rate == "default" else [f"--codec={rate}"]
    activations, gradients = rate.split(",")
    return [f"--activation-bits={activations}", f"--gradient-bits={gradients}"]


if __name__ == "__main__":
    typer.run(main)
