"""Run jobs of every layout under seeded faults, in virtual time. A failing seed replays:

python tests/simulate.py [--faults N] [--layout PATTERN] [--seed N] [--verbose]
"""

import gc
import logging
import os
import re
import sys
import tempfile
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import typer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.core.errors import HecopipeError
from hecopipe.model.library import configure_libraries

_simulator = None


def check(layout, seed):
    return replace(_simulator.check(layout, seed), weights={})


def in_child(layout, seed):
    """Run each job in a process of its own, so that none depends on those before it."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(check, layout, seed).result()


def main(faults: int = 1000, layout: str = "", seed: int = 0, verbose: bool = False):
    """Run jobs from --seed on, until each layout that matches --layout has had --faults faults."""
    from support.virtual.simulation import LAYOUTS, Simulator

    logging.basicConfig(level=logging.INFO if verbose else logging.CRITICAL, format="%(message)s")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        global _simulator
        simulator = _simulator = Simulator(Path(folder))
        print_header("Layout", "Jobs", "Faults", "Lost disks", "Clear errors", "Failed seeds")
        for name in filter(re.compile(layout).search, LAYOUTS):
            totals, errors, wrong = Counter(), 0, []
            simulator.undisturbed(name)
            gc.freeze()
            for jobs in count(1):
                try:
                    outcome = in_child(name, seed + jobs - 1)
                    totals, errors = totals + outcome.faults, errors + len(outcome.errors)
                    print(
                        name,
                        seed + jobs - 1,
                        outcome.faults.total(),
                        zlib.crc32(str(outcome.trace).encode()),
                        file=sys.stderr,
                    )
                except (AssertionError, HecopipeError) as error:
                    wrong.append(seed + jobs - 1)
                    print(
                        f"--layout '^{name}$' --seed {wrong[-1]}: {str(error)[-1500:]}",
                        file=sys.stderr,
                    )
                if totals.total() >= faults or len(wrong) >= min(faults, 3):
                    break
            lost = totals["lost disk"] + totals["old scheduler folder"]
            print_row(
                name, jobs, totals.total(), lost, errors, ", ".join(map(str, wrong)) or "none"
            )
            failed += wrong
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    configure_libraries()
    typer.run(main)
