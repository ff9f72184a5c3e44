"""How a command that follows a job ends: with its summary, or by a signal."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from hecopipe.cli.terminal import printable


@contextmanager
def interruptible(otherwise: str) -> Iterator[None]:
    """SIGTERM and SIGHUP are as Ctrl-C. `otherwise` is said if the interruption says nothing."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt as interruption:
        print(f"interrupted: {printable(str(interruption) or otherwise)}", file=sys.stderr)
        raise typer.Exit(130) from None


def print_summary(summary: dict[str, Any], out: Path) -> None:
    from hecopipe.client.run_folder import unit_of

    bits, unit = summary["bits_per_value"], unit_of(summary)
    first, last = summary["evaluations"][0], summary["evaluations"][-1]
    print(f"held-out loss   {first['loss']:.4f} -> {last['loss']:.4f}")
    if "accuracy" in last:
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
