"""`hecopipe bench`."""

from __future__ import annotations

import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer


def bench(
    data: Annotated[
        Path,
        typer.Option(help="A text file to train on.", metavar="PATH", exists=True, dir_okay=False),
    ],
    out: Annotated[
        Path, typer.Option(help="For results. The same folder resumes.", metavar="DIR")
    ] = Path("runs/bench"),
    quick: Annotated[
        bool, typer.Option("--quick", help="One scenario, four systems, speed only.")
    ] = False,
    workload: Annotated[str, typer.Option(help="What to train.", metavar="mini|gpt2")] = "mini",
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
    """Compare HeCoPipe with its baselines on emulated Wi-Fi. Needs root and iproute2."""
    from hecopipe.bench.suite import choose_matrix, run_benchmark
    from hecopipe.model.library import configure_libraries

    def say(run: str) -> None:
        print(f"{time.strftime('%H:%M:%S')} {run}", file=sys.stderr, flush=True)

    configure_libraries()
    matrix = choose_matrix(workload, scenario or (), system or (), seeds, quick=quick)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        print(run_benchmark(matrix, data, out, say))
    except KeyboardInterrupt:
        print("interrupted: the same command goes on from here", file=sys.stderr)
        raise typer.Exit(130) from None
