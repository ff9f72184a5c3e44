"""Measuring the idle nodes to compare the ways of running a job, and taking the best."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from hecopipe.errors import InputError
from hecopipe.forecast import Forecast
from hecopipe.link.endpoint import Endpoint
from hecopipe.model_files import read_config
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.planner.forecast import compare
from hecopipe.scheduler.planning import Planning
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.scheduler.roster import gather_nodes
from hecopipe.scheduler.stage_client import StageClient
from hecopipe.scheduler.tasks import unless
from hecopipe.scheduler.totals import Totals
from hecopipe.spec import DEFAULT_SEQ_LEN, MOST_WORKERS, TrainSpec
from hecopipe.status import JobState


def study(name: str, config_json: str, spec: TrainSpec) -> Planning:
    """For the compute thread: as for a job, but with neither weights nor data."""
    from hecopipe.model import hub
    from hecopipe.model.config import context_length
    from hecopipe.scheduler.language_model import LanguageModel

    model = LanguageModel(name, config_json or read_config(hub.download(name, weights=False), name))
    model.check_spec(spec)
    model.check_architecture()
    usual = min(DEFAULT_SEQ_LEN, context_length(model.config) or DEFAULT_SEQ_LEN)
    spec = model.filled(spec.model_copy(update={"seq_len": spec.seq_len or usual}))
    return Planning(model, spec, Totals())


async def foresee(
    planning: Planning,
    members: Sequence[Member],
    registry: Registry,
    endpoint: Endpoint,
    rows: int = MOST_WORKERS,
) -> Forecast:
    """`rows` is how many the data has."""
    spec = planning.spec
    if len(members) < (wanted := spec.wanted_stages or spec.workers or 1):
        raise InputError(
            f"{len(members)} nodes that can be stages are idle, and {wanted} are needed"
        )

    async def measure() -> Forecast:
        planning.use({m.name: StageClient.of(m, endpoint) for m in members}, members)
        problem = await planning.measure()
        may_work = [m.name for m in members if not (m.info.role or spec.activation_bits)]
        uplinks = {name: await planning.path(name, None) for name in may_work}
        most_workers = min(spec.batch_size, rows, MOST_WORKERS)
        return await asyncio.to_thread(compare, problem, spec, uplinks, most_workers)

    return await unless(measure(), registry.watch(members, lambda _: None))


async def choose_layout(
    job: Job, planning: Planning, rows: int, registry: Registry, endpoint: Endpoint
) -> None:
    """Once for a job. Workers get `dgd`, whose steps are a pipeline's."""
    members = await gather_nodes(job, registry.grace_s, lambda: registry.idle("stage"), 1)
    way = None
    if len(members) > 1:
        job.enter(JobState.LOADING, "comparing the ways to run it")
        forecast = await foresee(planning, members, registry, endpoint, rows)
        way = forecast.way(forecast.best)
    if way:
        speeds = (f"{each.tokens_per_s:,.0f} on {each}" for each in forecast.ways if each.places)
        job.note(f"expected tokens/s: {', '.join(speeds)}. Taking {way}")
    if way and way.kind == "workers":
        job.settle({"workers": len(way.places), "scheme": "dgd", "stragglers": 0}, None)
    elif way and way.kind == "one device":
        job.settle({"stages": 1}, way.plan)
    else:
        job.settle({"pipeline": True}, None)
