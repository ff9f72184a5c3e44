"""Measure how the time and the memory of reading a data file grow with its size."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import typer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.bench.text import read_text

_RECORD_CHARACTERS = 1000


def main(
    text: Path, megabytes: list[int], model: str = "openai-community/gpt2", pairs: bool = False
) -> None:
    """Time `hecopipe data` on a JSON Lines file of each size, made by repeating TEXT."""
    whole = "".join(read_text(text, str(text)))
    pieces = [
        whole[at : at + _RECORD_CHARACTERS] for at in range(0, len(whole), _RECORD_CHARACTERS)
    ]
    records = (
        {"prompt": each[:100], "completion": each[100:]} if pairs else {"text": each}
        for each in pieces
    )
    lines = cycle([json.dumps(record).encode() + b"\n" for record in records])
    print_header("File", "Tokens", "Seconds", "Peak memory")
    for size in megabytes:
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            while file.tell() < size * 1_000_000:
                file.write(next(lines))
            file.flush()
            command = [sys.executable, "-m", "hecopipe.cli", "data", file.name, f"--model={model}"]
            started, run = (
                time.monotonic(),
                subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE),
            )
            assert run.stdout is not None
            tokens = json.load(run.stdout)["tokens"]
            peak_kib, took_s = os.wait4(run.pid, 0)[2].ru_maxrss, time.monotonic() - started
        peak_mb = peak_kib * 1024 / 1e6
        print_row(f"{size:,} MB", f"{tokens:,}", f"{took_s:,.0f}", f"{peak_mb:,.0f} MB")


if __name__ == "__main__":
    typer.run(main)
