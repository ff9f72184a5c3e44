"""Start services and `hecopipe train` as a user would, read the results, and print tables."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hecopipe.client.service import Service
from hecopipe.model.library import users_hub_cache

# Baselines and lossless runs compute in fp32. Without this option, bf16 would favour HeCoPipe.
IN_FP32 = "--compute=fp32"


def start_service(stack: ExitStack, folder: Path, name: str, *arguments: str) -> Service:
    """Start a service on loopback, with the user's Hugging Face cache. `stack` stops it."""
    common = "--listen=127.0.0.1:0", f"--state={folder / name}"
    log, cache = folder / f"{name}.log", users_hub_cache()
    service = Service(name, [*arguments, *common], log, environment=cache)
    stack.callback(service.stop)
    return service


def start_cluster(
    stack: ExitStack, folder: Path, model: Path, names: Sequence[str], *options: str
) -> tuple[str, list[Service]]:
    """Start a scheduler and a node for each name. Return the --scheduler option and the nodes."""

    def start(name: str, *arguments: str) -> Service:
        return start_service(stack, folder, name, *arguments, f"--model-dir={model}", *options)

    scheduler = f"--scheduler={start('scheduler', 'scheduler').read_address()}"
    return scheduler, [start(n, "node", scheduler, f"--name={n}", "--threads=1") for n in names]


def run_training(*options: str, out: Path | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        command = [sys.executable, "-m", "hecopipe.cli", "train", f"--out={out}", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        return read_summary(out)


def start_training(out: Path, *options: str) -> subprocess.Popen[bytes]:
    """Start `hecopipe train` in the background, with its output in a .log file beside `out`."""
    command = [sys.executable, "-m", "hecopipe.cli", "train", f"--out={out}", *options]
    with out.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def read_metrics(out: Path) -> list[dict[str, Any]]:
    path = out / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def read_summary(out: Path) -> dict[str, Any]:
    summary: dict[str, Any] = json.loads((out / "summary.json").read_text())
    return summary


def rate_options(activation_bits: object, gradient_bits: object) -> tuple[str, ...]:
    return f"--activation-bits={activation_bits}", f"--gradient-bits={gradient_bits}"


def markdown_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_row(*cells: object) -> None:
    print(markdown_row(cells), flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
