"""What compression costs a coded job on a bad link, beside the quality guard's estimate."""

from __future__ import annotations

import tempfile
from pathlib import Path

import typer

from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import IN_FP32, print_header, print_row, run_training


def main(data: Path, scheme: str = "dgd", scenario: str = "mobility-loss") -> None:
    """Train mini and GPT-2 on four workers: lossless on loopback, and adaptive on the scenario."""
    print_header(
        "Model",
        "Before",
        "Lossless",
        "Adaptive",
        "Above lossless",
        "Estimate",
        "Bits per gradient, and per weight",
    )
    with tempfile.TemporaryDirectory() as mini:
        write_mini(Path(mini))
        workloads = {
            "mini, `--full`, 60 steps": [mini, "--full", "--batch-size=16", "--steps=60"],
            "GPT-2, LoRA, 30 steps": ["openai-community/gpt2", "--batch-size=4", "--steps=30"],
        }
        for name, (model, *options) in workloads.items():
            options += f"--model={model}", f"--data={data}", "--workers=4", f"--scheme={scheme}"
            options += "--lr=1e-3", "--samples=0", IN_FP32
            lossless = run_training(*options, "--codec=fp32")["eval_loss"]
            run = run_training(*options, f"--scenario={scenario}")
            losses = run["eval_loss_before"], lossless, run["eval_loss"]
            bits = run["bits_per_value"]
            print_row(
                name,
                *(f"{each:.3f}" for each in (*losses, run["eval_loss"] - lossless, run["damage"])),
                f"{bits['gradients']:.1f}, {bits['weights']:.1f}",
            )


if __name__ == "__main__":
    typer.run(main)
