"""Run the coding benchmark on all cores, saving each result so that it can be resumed."""

from __future__ import annotations

import multiprocessing
import signal
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from hecopipe.bench.coding.tables import markdown
from hecopipe.bench.coding.trials import Trial
from hecopipe.bench.coding.tuning import Cell, Tuned, tune
from hecopipe.bench.results import claim_folder
from hecopipe.core import machine
from hecopipe.core.errors import InputError
from hecopipe.storage.files import FileRef

if TYPE_CHECKING:
    from hecopipe.bench.coding.tasks import Task

_TUNED = TypeAdapter(Tuned)


def run_coding(trial: Trial, data: Path | None, out: Path, say: Callable[[str], None]) -> str:
    if trial.reads_text and data is None:
        raise InputError(f"{trial.model} needs a text file to train on: give --data")
    if not trial.reads_text and not find_spec("sklearn"):
        raise InputError("the digits come with scikit-learn: pip install scikit-learn")
    text = FileRef.of(data).sha256 if data and trial.reads_text else "digits"
    claim_folder(out, f"{trial}, data {text}\n")
    (out / "raw").mkdir(exist_ok=True)
    wanted = product(trial.straggler_counts, trial.kinds, trial.schemes)
    cells = dict.fromkeys(Cell(kind, s, scheme).trained_as for s, kind, scheme in wanted)
    paths = {cell: out / "raw" / f"{cell.kind}-{cell.s}-{cell.scheme}.json" for cell in cells}
    if left := [cell for cell in cells if not paths[cell].exists()]:
        processes = min(machine.cores(), len(left))
        with multiprocessing.get_context("spawn").Pool(processes, _ignore_ctrl_c) as pool:
            for cell, tuned in pool.imap_unordered(partial(_tune, trial, data), left):
                partial_path = paths[cell].with_suffix(".partial")
                partial_path.write_bytes(_TUNED.dump_json(tuned))
                partial_path.replace(paths[cell])
                say(f"{paths[cell].stem}: {tuned.tried} settings tried")
    tables = markdown(trial, {c: _TUNED.validate_json(paths[c].read_bytes()) for c in cells})
    (out / "tables.md").write_text(tables + "\n", "utf-8")
    return tables


def _ignore_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and ends the pool.


def _tune(trial: Trial, data: Path | None, cell: Cell) -> tuple[Cell, Tuned]:
    return cell, tune(trial, _task(trial, data), cell)


@cache
def _task(trial: Trial, data: Path | None) -> Task:
    import torch

    from hecopipe.bench.coding.tasks import load_task

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        return load_task(trial, data, Path(scratch))
