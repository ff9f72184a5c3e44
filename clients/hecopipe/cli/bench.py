"""`hecopipe bench`."""

from __future__ import annotations

import signal
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from hecopipe.core.errors import InputError


def bench(
    data: Annotated[
        Path | None,
        typer.Option(help="A text file to train on.", metavar="PATH", exists=True, dir_okay=False),
    ] = None,
    out: Annotated[
        Path, typer.Option(help="For results. The same folder resumes.", metavar="DIR")
    ] = Path("runs/bench"),
    quick: Annotated[
        bool, typer.Option("--quick", help="One scenario, four systems, speed only.")
    ] = False,
    workload: Annotated[
        str,
        typer.Option(
            help="On a pipeline: mini or gpt2. On coded workers: coding, coding-resnet or "
            "coding-distilgpt2.",
            metavar="NAME",
        ),
    ] = "mini",
    scenario: Annotated[
        list[str] | None,
        typer.Option(
            help="As for train. Repeatable.", metavar="NAME|FILE", show_default="the five"
        ),
    ] = None,
    system: Annotated[
        list[str] | None,
        typer.Option(
            help="hecopipe, peer-cubic, peer-bbr, ftpipehd-cubic, ftpipehd-bbr, int8-bbr, no-harq "
            "or fixed-rate. Repeatable.",
            metavar="NAME",
            show_default="all",
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(help="For mobility-loss.", min=1, metavar="N", show_default="3")
    ] = None,
) -> None:
    """Compare HeCoPipe with its baselines on emulated Wi-Fi.

    That needs root and iproute2. It also compares the gradient-coding schemes with each other."""
    if find_spec("hecopipe.bench") is None:
        raise InputError(
            "the benchmarks are a package of their own: run `pip install ./benchmarks` in "
            "HeCoPipe's repository"
        )
    from hecopipe.bench.coding.suite import run_coding
    from hecopipe.bench.coding.trials import TRIALS
    from hecopipe.bench.suite import choose_matrix, run_benchmark
    from hecopipe.model.library import configure_libraries

    def say(run: str) -> None:
        print(f"{time.strftime('%H:%M:%S')} {run}", file=sys.stderr, flush=True)

    configure_libraries()
    if workload in TRIALS:
        if quick or scenario or system or seeds:
            raise InputError(f"--workload {workload} takes only --data and --out")
        run = partial(run_coding, TRIALS[workload], data)
    else:
        matrix = choose_matrix(workload, scenario or (), system or (), seeds, quick=quick)
        if data is None:
            raise InputError("missing --data; see `hecopipe bench --help`")
        run = partial(run_benchmark, matrix, data)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        print(run(out, say))
    except KeyboardInterrupt:
        print("interrupted: the same command goes on from here", file=sys.stderr)
        raise typer.Exit(130) from None
