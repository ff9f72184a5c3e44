"""Measuring the idle nodes to compare a job's possible layouts, and choosing the best."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from hecopipe.core import machine
from hecopipe.core.errors import InputError
from hecopipe.core.tasks import run_guarded
from hecopipe.link.endpoint import Endpoint
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.cluster.waiting import wait_for_nodes
from hecopipe.scheduler.placement.planning import Planning
from hecopipe.scheduler.planner.forecast import compare
from hecopipe.scheduler.planner.search import NoRoomError
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.forecast import Forecast
from hecopipe.schema.spec import DEFAULT_SEQ_LEN, MAX_WORKERS, TrainSpec
from hecopipe.schema.status import JobState
from hecopipe.storage.model_files import read_config

_SETTLED_S = 5.0


def planning_for(name: str, config_json: str, spec: TrainSpec) -> Planning:
    """Build a `Planning` from the model's config alone. Call this on the compute thread."""
    from hecopipe.model import hub
    from hecopipe.model.config import context_length
    from hecopipe.scheduler.workloads.language_model import LanguageModel

    model = LanguageModel(name, config_json or read_config(hub.download(name, weights=False), name))
    model.check_spec(spec)
    model.check_architecture()
    usual = min(DEFAULT_SEQ_LEN, context_length(model.config) or DEFAULT_SEQ_LEN)
    filled = model.filled(spec.model_copy(update={"seq_len": spec.seq_len or usual}))
    return Planning(model, filled, Totals(), narrower=model.narrower_forms(spec))


async def forecast_layouts(
    planning: Planning,
    members: Sequence[Member],
    registry: Registry,
    endpoint: Endpoint,
    rows: int = MAX_WORKERS,
) -> Forecast:
    """Measure these nodes, and forecast each layout. There are at most `rows` workers."""
    spec = planning.spec
    stages = [member.name for member in members if member.info.role != "worker"]
    is_for_stages = spec.activation_bits or spec.staleness == "1"
    workers = [m.name for m in members if m.info.role != "stage" and not is_for_stages]
    are_whole = spec.workers and not spec.has_pipelined_workers
    able = workers if are_whole else stages if spec.wanted_stages else members
    if len(able) < (wanted := spec.wanted_nodes or 1):
        raise InputError(f"too few idle nodes: {len(able)} can run this, and {wanted} are needed")

    async def measure() -> Forecast:
        planning.use({m.name: StageClient.of(m, endpoint) for m in members}, members)
        for _ in planning.frozen_forms():
            if (forecast := await compare_layouts()).best:
                break
        return forecast

    async def compare_layouts() -> Forecast:
        problem = await planning.measure()
        chosen = workers[: spec.workers or min(spec.batch_size, rows, MAX_WORKERS)]
        is_free = not (spec.has_layout or is_for_stages) and 2 * rows >= len(stages) >= 4
        has_replicas = spec.has_pipelined_workers or is_free
        asked = dict.fromkeys([*chosen, *(stages[:MAX_WORKERS] if has_replicas else ())])
        uplinks = {name: await planning.path(name, None) for name in asked}
        measured = problem, spec, stages, uplinks, machine.free_memory_bytes()
        found = await asyncio.to_thread(compare, *measured, chosen, planning.steps)
        return replace(found, frozen=planning.spec.frozen)

    return await run_guarded(measure(), registry.watch(members, lambda _: None))


async def choose_layout(
    job: Job, planning: Planning, rows: int, registry: Registry, endpoint: Endpoint
) -> None:
    """Fix the job's layout for good."""
    while True:
        members = await wait_for_nodes(job, registry.grace_s, registry.idle, 1)
        if time.monotonic() - max(member.joined_at for member in members) > _SETTLED_S:
            break
        job.enter(JobState.WAITING, "waiting a moment, since nodes are still joining")
        await asyncio.sleep(_SETTLED_S / 20)
    way = None
    if len(members) > 1 or members[0].info.role == "worker":
        job.enter(JobState.LOADING, "comparing the ways to run the job")
        forecast = await forecast_layouts(planning, members, registry, endpoint, rows)
        way = forecast.way(forecast.best)
        if not way and [each.kind for each in forecast.ways] == ["workers"]:
            raise NoRoomError(forecast.ways[0].obstacle)
    if way:
        speeds = (f"{each.tokens_per_s:,.0f} on {each}" for each in forecast.ways if each.places)
        job.note(f"expected tokens/s: {', '.join(speeds)}. Taking {way}")
    nodes = [place.node for place in way.places] if way else []
    if way and way.replicas:
        job.set_layout(way.options | ({} if way.local_steps else {"stragglers": 0}), nodes)
    elif way and (len(nodes) == 1 or len(nodes) < sum(m.info.role != "worker" for m in members)):
        job.set_layout({"stages": len(nodes)}, nodes)
    else:
        job.set_layout({"pipeline": True}, nodes)
