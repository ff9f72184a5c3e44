"""Run the pipeline benchmark, and write its raw data, tables and plots to a folder."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hecopipe.bench.airlink import check_available
from hecopipe.bench.coding.trials import TRIALS
from hecopipe.bench.edge.runner import EdgeRunner
from hecopipe.bench.edge.tables import EdgeTables
from hecopipe.bench.matrix import HEADLINE, Matrix, Runner
from hecopipe.bench.results import Store, claim_folder
from hecopipe.bench.systems import INT8, LABELS, OURS, SYNCHRONOUS
from hecopipe.bench.tables import Tables
from hecopipe.bench.workloads import WORKLOADS, Materials
from hecopipe.client.scenarios import load_scenario
from hecopipe.core.errors import InputError
from hecopipe.emulator.scenario import SCENARIOS, Scenario
from hecopipe.storage.files import FileRef

_QUICK_SYSTEMS = (OURS, INT8, "peer-bbr", "ftpipehd-bbr")
_EDGE_SCENARIOS = ("stable", HEADLINE, "obstruction")
# The peer is written for GPT-2.
_EDGE_SYSTEMS = {"edge": (OURS, SYNCHRONOUS, "peer-bbr"), "edge-smollm2": (OURS, SYNCHRONOUS)}


def choose_matrix(
    workload: str,
    scenarios: Sequence[str],
    systems: Sequence[str],
    seeds: int | None,
    *,
    quick: bool,
) -> Matrix:
    for flag, given, known in (
        ("workload", [workload], [*WORKLOADS, *TRIALS]),
        ("system", systems, LABELS),
    ):
        for name in (each for each in given if each not in known):
            raise InputError(f"--{flag} {name!r} is not one of {', '.join(known)}")
    loaded, is_edge = {}, bool(WORKLOADS[workload].pace_ms)
    if is_edge and (odd := set(systems) - set(_EDGE_SYSTEMS[workload])):
        raise InputError(f"--workload {workload} has no --system {min(odd)}")
    for given in scenarios or ([HEADLINE] if quick else _EDGE_SCENARIOS if is_edge else SCENARIOS):
        name = re.sub(r"[^\w-]+", "-", Path(given).stem)
        if name in loaded or (name in SCENARIOS and name != given):
            raise InputError(f"--scenario {given}: the name {name} is taken")
        scenario = load_scenario(given)
        loaded[name] = replace(scenario, rate=scenario.rate.scaled(WORKLOADS[workload].rate_scale))
    usual = _QUICK_SYSTEMS if quick else [each for each in LABELS if each != SYNCHRONOUS]
    chosen = tuple(
        systems or (_EDGE_SYSTEMS[workload][: 1 if quick else None] if is_edge else usual)
    )
    return Matrix(
        workload, loaded, chosen, seeds or (1 if quick else 3), 1 if quick else 2, not quick
    )


def run_benchmark(matrix: Matrix, data: Path, out: Path, say: Callable[[str], None]) -> str:
    """Run the matrix and return its tables. If it fails, the finished runs still get tables."""
    check_available()
    claim_folder(
        out, f"{matrix.workload_name}, {matrix.loops} loops, data {FileRef.of(data).sha256}\n"
    )
    store = Store(out / "raw")
    for name, scenario in matrix.scenarios.items():
        pin_scenario(out / "raw" / f"{name}.scenario", scenario)
    is_edge = matrix.workload.pace_ms
    tables = EdgeTables(matrix, store) if is_edge else Tables(matrix, store)
    with ExitStack() as stack:
        if isinstance(tables, Tables):
            stack.callback(tables.write_plots, out)
        stack.callback(lambda: (out / "tables.md").write_text(tables.markdown() + "\n", "utf-8"))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        materials = Materials(scratch, matrix.workload.seq_len)
        materials.prepare(matrix.workload, data)
        (EdgeRunner if is_edge else Runner)(matrix, materials, store, stack, say).run_all()
    return tables.markdown()


def pin_scenario(path: Path, scenario: Scenario) -> None:
    """Record a scenario's hash, so that its runs are not resumed on another file of that name."""
    described = repr(vars(scenario) | {"rate": scenario.rate.steps})
    digest = hashlib.sha256(described.encode()).hexdigest()
    if path.exists() and path.read_text() != digest:
        raise InputError(f"the runs of {path.stem} were on another network: choose another --out")
    path.write_text(digest)
