"""Running `hecopipe train` as a user would, for its summary."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def run_training(*options: str, out: Path | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        command = [sys.executable, "-m", "hecopipe.cli", "train", f"--out={out}", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        summary: dict[str, Any] = json.loads((out / "summary.json").read_text())
    return summary


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
