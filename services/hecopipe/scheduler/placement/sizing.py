"""How many like devices a model needs, from its config alone and with no cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

from hecopipe.model.cost import measure_kept_bytes
from hecopipe.scheduler.placement.layout_selection import planning_for
from hecopipe.scheduler.planner.search import NoRoomError, best_plan
from hecopipe.schema.plan import Capacity, PathSpeed
from hecopipe.schema.spec import TrainSpec

_COUNTS = (1, 2, 4, 8)
# Only memory is reported. These make the cuts those of equal devices on a good network.
_SECONDS_PER_WEIGHT, _PATH = 1e-12, PathSpeed(100.0, 0.005)


@dataclass(frozen=True)
class Fit:
    devices: int
    frozen: str = ""  # the widest form that fits, or empty if none does
    need_bytes: int = 0  # on the fullest device
    recompute: bool = False


def what_fits(name: str, config_json: str, spec: TrainSpec, budget_bytes: int) -> Iterator[Fit]:
    """Yield how the job fits on each count of devices, if each has that `--memory`."""
    model = planning_for(name, config_json, spec).model
    # Activations are counted in fp32, which takes the most. Any compact form keeps the same.
    lean = {"compute": "fp32", "frozen": "fp32" if spec.full else "int4"}
    token_bytes, call_bytes = measure_kept_bytes(
        model.config, model.structure, spec.model_copy(update=lean)
    )
    block_s, head_s = (_SECONDS_PER_WEIGHT * n for n in (model.weights.block, model.weights.head))
    for count in [spec.wanted_stages] if spec.wanted_stages else _COUNTS:
        if count > model.blocks:
            return
        nodes = {
            each: Capacity(
                0.0, block_s, head_s, kept_bytes=token_bytes, copied_bytes=call_bytes,
                machine=each, budget_bytes=budget_bytes,
            )
            for each in map(str, range(count))
        }  # fmt: skip
        paths = dict.fromkeys(map(frozenset, combinations(nodes, 2)), _PATH)
        planning, fit = planning_for(name, model.config_json, spec), Fit(count)
        for _ in planning.frozen_forms():
            with suppress(NoRoomError):
                plan = best_plan(problem := planning.problem(nodes, paths), None, spec.microbatches)
                need = max(problem.memory_bytes(plan, node) for node in plan.nodes)
                fit = Fit(count, planning.spec.frozen, need, plan.recompute)
                break
        yield fit
