"""The end of a command that follows a job: its summary, or an interruption."""

from __future__ import annotations

import math
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import typer

from hecopipe.cli.terminal import printable

# A signal that is sent to both a process and its group arrives twice, but must count once.
_DEBOUNCE_S = 0.5
_SHOWN_CHARACTERS = 300


@contextmanager
def interruptible(fallback: str) -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C: print its message, or `fallback`, and exit with 130."""
    interrupted_at = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal interrupted_at
        if time.monotonic() - interrupted_at > _DEBOUNCE_S:
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt as interruption:
        with suppress(OSError):
            print(f"interrupted: {printable(str(interruption) or fallback)}", file=sys.stderr)
        raise typer.Exit(130) from None


def print_summary(summary: dict[str, Any], out: Path) -> None:
    from hecopipe.client.run_folder import loss_name_of, unit_of

    bits, unit = summary["bits_per_value"], unit_of(summary)
    first, last = summary["evaluations"][0], summary["evaluations"][-1]
    print(f"{loss_name_of(summary):<14}  {first['loss']:.4f} -> {summary['eval_loss']:.4f}")
    if (best := summary.get("best_step", summary["steps"])) < summary["steps"]:
        print(
            f"exported        step {best:,}, since by the last that loss rose to {last['loss']:.4f}"
        )
    if "accuracy" in first and "accuracy" in last:
        print(f"accuracy        {first['accuracy']:.1%} -> {last['accuracy']:.1%}")
    print(
        f"trained         {summary['steps']:,} steps, {summary['tokens']:,} {unit}, "
        f"{summary['tokens_per_s']:,.0f} {unit}/s"
    )
    if "workers" in summary:
        print(
            f"with workers    {bits['gradients']:.2f} bits per gradient, {bits['weights']:.2f} per "
            f"weight, {summary['wire_bytes'] / 1e6:,.1f} MB in all"
        )
    if bits["activations"]:
        print(
            f"between stages  {bits['activations']:.2f} bits per activation, "
            f"{bits['gradients']:.2f} per gradient, {summary['wire_bytes'] / 1e6:,.1f} MB in all"
        )
    print(f"report          {printable(str(out / 'report.html'))}")
    print(f"model           {printable(str(out / 'model'))}")
    if unit == "tokens":
        _print_samples(out)


def _print_samples(out: Path) -> None:
    """Print the model's answers to the sample prompts, and the command to ask it more."""
    from hecopipe.client.run_folder import RunRecord
    from hecopipe.client.samples import read_samples

    samples = read_samples(out)
    for sample in (each for each in samples if "answer" in each):
        print(f"\nprompt          {_excerpt(sample['prompt'])}")
        print(f"answer          {_excerpt(sample['answer'])}{' ...' * (not sample['has_stopped'])}")
        if sample["answer"] != sample["expected"].strip():
            print(f"in the data     {_excerpt(sample['expected'])}")
    first, record = samples[0] if samples else {}, RunRecord.read(out)
    options = record.options if record else {}
    given = {name: options.get(name) for name in ("scheduler", "certs", "insecure", "frozen")}
    given |= {"raw": first.get("is_raw") or not samples, "system": first.get("system")}
    words = ["hecopipe", "generate", "--model", str(out)]
    for name, value in given.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)] if value else []
    prompt = first.get("prompt", "")
    words += ["--prompt", prompt if 0 < len(prompt) <= _SHOWN_CHARACTERS else "TEXT"]
    print(f"\nto ask more     {printable(shlex.join(words), keep=chr(10))}")


def _excerpt(text: str) -> str:
    ellipsis = " ..." if len(text) > _SHOWN_CHARACTERS else ""
    shown = printable(text[:_SHOWN_CHARACTERS], keep="\n") + ellipsis
    return shown.replace("\n", "\n" + " " * 16)
