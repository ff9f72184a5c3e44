"""Compare the held-out loss after training at several precisions with a lossless run's."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe.bench.runs import IN_FP32, print_header, print_row, rate_options, run_training


def main(
    model: str,
    data: Path,
    rates: Annotated[list[str], typer.Argument(help="A codec, or ACTIVATION,GRADIENT bits")],
    steps: int = 60,
    seed: int = 0,
    options: Annotated[str, typer.Option(help="Further options of `hecopipe train`")] = "",
) -> None:
    """Train MODEL on DATA in fp32 and at each of RATES, and compare the held-out losses."""
    common = [
        f"--model={model}",
        f"--data={data}",
        f"--steps={steps}",
        f"--seed={seed}",
        "--lr=1e-3",
        IN_FP32,
        *options.split(),
    ]
    print_header(
        "Codec", "Bits", "Mean bits", "Before", "After", "Above fp32", "Estimate", "Blocks", "MB"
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
            " + ".join(f"{_damage(summary, kind):.4f}" for kind in summary["bits_per_value"]),
            blocks,
            ", ".join(f"{stage['weight_bytes'] / 1e6:.0f}" for stage in summary["stages"]),
        )


def _damage(summary: dict[str, Any], tensors: str) -> float:
    return float(sum(flow["damage"] for flow in summary["flows"] if flow["tensors"] == tensors))


def _codec_options(rate: str) -> tuple[str, ...]:
    return rate_options(*rate.split(",")) if "," in rate else (f"--codec={rate}",)


if __name__ == "__main__":
    typer.run(main)
