"""The `hecopipe plan` command."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import open_cluster, option, select
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import StatusPrinter, printable, table
from hecopipe.core.errors import HecopipeError
from hecopipe.schema.status import size

if TYPE_CHECKING:
    from hecopipe.schema.forecast import Forecast
    from hecopipe.schema.spec import TrainSpec


def plan(
    context: typer.Context,
    model: Annotated[str, option("Plan for this Hugging Face model or model folder.", "NAME|DIR")],
    batch_size: Annotated[int | None, option("Assume N sequences per step.", "N", "8")] = None,
    seq_len: Annotated[int | None, option("Assume N tokens per sequence.", "N", "128")] = None,
    steps: Annotated[int | None, option("Assume a run of N steps.", "N", "1000")] = None,
    microbatches: shared.Microbatches = None,
    lora_rank: shared.LoraRank = None,
    full: shared.Full = None,
    frozen: shared.Frozen = None,
    recompute: shared.Recompute = None,
    stages: shared.Stages = None,
    split: shared.Split = None,
    workers: Annotated[int | None, option("Split the data over N replicas.", "N", "all")] = None,
    local_steps: shared.LocalSteps = None,
    codec: shared.Codec = None,
    compute: shared.Compute = None,
    staleness: shared.Staleness = None,
    fit: Annotated[
        str | None,
        option("Only show what fits on 1, 2, 4 and 8 devices with this --memory each.", "SIZE"),
    ] = None,
    as_json: shared.Json = False,
    cluster: shared.OnCluster = None,
    state: shared.DeviceState = None,
    scheduler: shared.OptionalScheduler = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    scenario: shared.Scenario = None,
) -> None:
    """Estimate the placement, memory and speed of each layout, without reading weights or data."""
    from hecopipe.client.options import as_spec
    from hecopipe.rpc.convert import to_fields
    from hecopipe.schema.spec import TrainSpec

    options = select(context.params, TrainSpec.model_fields)
    spec, say = as_spec(options), StatusPrinter()
    if fit:
        with interruptible("nothing is changed"):
            return _print_fits(model, spec, shared.parse_size(fit, "--fit"), as_json=as_json)
    nodes = spec.wanted_nodes
    with interruptible("nothing is changed"), open_cluster(context.params, nodes, say) as opened:
        say("measuring the nodes and links")
        forecast = opened.plan(model, **options)
    text = _paragraphs(forecast, is_default=bool(scheduler or cluster) and not nodes)
    print(json.dumps(to_fields(forecast), indent=2) if as_json else "\n\n".join(text))
    if not forecast.best:
        raise HecopipeError(
            "the model does not fit. Add a device, lower --seq-len, or use LoRA with --frozen int4"
        )
    return None


def _print_fits(model: str, spec: TrainSpec, budget_bytes: int, *, as_json: bool) -> None:
    from hecopipe.client.model_names import model_folder
    from hecopipe.model.library import configure_libraries
    from hecopipe.storage.model_files import read_config

    config_json = read_config(folder, model) if (folder := model_folder(model)) else ""
    configure_libraries()
    from hecopipe.scheduler.placement.sizing import what_fits

    fits = list(what_fits(model, config_json, spec, budget_bytes))
    rows = [
        (str(fit.devices), fit.frozen, size(fit.need_bytes), "yes" if fit.recompute else "no")
        if fit.frozen
        else (str(fit.devices), "does not fit", "", "")
        for fit in fits
    ]
    text = table(("DEVICES", "FROZEN WEIGHTS", "NEEDS", "RECOMPUTES"), rows)
    print(json.dumps(list(map(asdict, fits)), indent=2) if as_json else text)


def _paragraphs(forecast: Forecast, *, is_default: bool) -> Iterator[str]:
    for way in forecast.ways:
        if way.obstacle:
            yield printable(f"{way.kind.capitalize()}: it does not fit: {way.obstacle}.")
            continue
        title = f"{way.kind.capitalize()}: about {way.tokens_per_s:,.0f} tokens/s"
        if way.plan and way.kind == "pipeline":
            title += f", in {way.plan.microbatches} microbatches"
        if way.stages > 1 and way.replicas:
            title += f", on {way.replicas} workers of {way.stages} stages"
        if way.local_steps:
            title += (
                f", averaged about every {way.local_steps} step{'s' * (way.local_steps > 1)}. "
                f"In reaching a loss that is worth about {way.progress:,.0f}"
            )
        title += ", recomputing" * bool(way.plan and way.plan.recompute)
        rows = [
            (
                p.node,
                p.layers,
                size(p.need_bytes),
                size(p.room_bytes),
                size(p.idle_bytes + p.need_bytes),
            )
            for p in way.places
        ]
        yield f"{title}\n{table(('NODE', 'LAYERS', 'NEEDS', 'MAY USE', 'WHOLE PROCESS'), rows)}"
    if forecast.best and forecast.frozen in ("int8", "int4"):
        yield f"The frozen weights are kept in {forecast.frozen}."
    if best := forecast.way(forecast.best):
        flags = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in best.options.items())
        if is_default:  # those flags would take the first nodes by name, not the fastest
            flags = "a job with neither --stages nor --workers takes that"
        others = [way.progress for way in forecast.ways if way is not best]
        verdict = f"The best is {best}"
        if best.kind == "one device" and any(others):
            is_faster = best.progress > max(others)
            verdict = f"One device would be {'faster' if is_faster else 'about as fast'}"
        yield printable(f"{verdict}: {flags}.")
