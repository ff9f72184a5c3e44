"""Measure how quickly rows that are added to a taught FAQ are learned, from the first run."""

from __future__ import annotations

import csv
import tempfile
import time
from pathlib import Path

import typer

from hecopipe.bench.defaults import count_right
from hecopipe.bench.faqs import made_up_faq
from hecopipe.bench.runs import print_header, print_row, run_training


def main(
    faq: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    added: int = 5,
    keep: Path | None = None,
) -> None:
    """Train on FAQ with no options, and then from that run on FAQ with made-up rows added."""
    with faq.open(newline="", encoding="utf-8") as file:
        header, *old = csv.reader(file)
    new = list(map(list, made_up_faq(added)))
    print_header("Run", "Steps", "The command's seconds", "Old answers right", "New answers right")
    with tempfile.TemporaryDirectory() as scratch:
        first, second, longer = (
            (keep or Path(scratch)) / n for n in ("first", "second", "faq.csv")
        )
        with longer.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *old, *new])
        for name, start, data, out in (
            ("From the base", model, faq, first),
            ("From that run, with the rows added", first, longer, second),
        ):
            started = time.monotonic()
            summary = run_training(f"--model={start}", f"--data={data}", out=out)
            seconds = time.monotonic() - started
            right = (f"{count_right(out / 'model', rows)} of {len(rows)}" for rows in (old, new))
            print_row(name, summary["steps"], f"{seconds:.0f}", *right)


if __name__ == "__main__":
    typer.run(main)
