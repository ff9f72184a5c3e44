"""The `hecopipe bench` command."""

from __future__ import annotations

import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from hecopipe.cli.options import flag, option
from hecopipe.cli.outcome import interruptible
from hecopipe.core.errors import InputError


def bench(
    data: Annotated[
        Path | None, option("Train on this text file.", "PATH", exists=True, dir_okay=False)
    ] = None,
    out: Annotated[
        Path, option("Write the results to this folder, resuming any that are there.", "DIR")
    ] = Path("runs/bench"),
    quick: Annotated[
        bool, flag("quick", "Measure only speed, for one scenario and four systems.")
    ] = False,
    workload: Annotated[
        str,
        option(
            "Run this workload: edge, edge-smollm2, mini or gpt2 on a pipeline; coding, "
            "coding-resnet or coding-distilgpt2 on gradient-coded workers.",
            "NAME",
        ),
    ] = "mini",
    scenario: Annotated[
        list[str] | None,
        option("Emulate this network, as `train` does. Repeatable.", "NAME|FILE", "all five"),
    ] = None,
    system: Annotated[
        list[str] | None,
        option(
            "Measure this system: hecopipe, peer-cubic, peer-bbr, ftpipehd-cubic, ftpipehd-bbr, "
            "int8-bbr, no-harq, fixed-rate or synchronous. Repeatable.",
            "NAME",
            "all",
        ),
    ] = None,
    seeds: Annotated[
        int | None, option("Run the mobility-loss scenario with N seeds.", "N", "3", min=1)
    ] = None,
) -> None:
    """Compare HeCoPipe with its baselines on emulated Wi-Fi.

    That needs root and iproute2. The coding workloads compare gradient-coding schemes instead."""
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
    with interruptible("the same command goes on from here"):
        print(run(out, say))
