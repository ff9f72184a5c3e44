"""`hecopipe plan`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from hecopipe.cli import where
from hecopipe.cli.options import CertsFolder, Insecure, flag, unset_option
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import StatusPrinter, printable, table
from hecopipe.core.errors import HecopipeError
from hecopipe.schema.status import size

if TYPE_CHECKING:
    from hecopipe.schema.forecast import Forecast

_NOT_OF_THE_JOB = "model", "as_json", "scheduler", "certs", "insecure"


def plan(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(help="A Hugging Face name, or a folder.", metavar="NAME|DIR")
    ],
    batch_size: Annotated[int | None, unset_option("Rows per optimizer step.", "N", "8")] = None,
    seq_len: Annotated[int | None, unset_option("Tokens per row.", "N", "128")] = None,
    microbatches: Annotated[int | None, unset_option("As in `train`.", "N", "planned")] = None,
    lora_rank: Annotated[int | None, unset_option("The adapter's rank.", "R", "8")] = None,
    full: Annotated[bool | None, flag("full", "Train all weights.")] = None,
    frozen: Annotated[
        str | None, unset_option("As in `train`.", "auto|fp32|bf16|fp16|int8")
    ] = None,
    recompute: Annotated[bool | None, flag("recompute", "As in `train`.")] = None,
    stages: where.Stages = None,
    split: Annotated[str | None, unset_option("Blocks per stage.", "N,N,...", "planned")] = None,
    workers: Annotated[
        int | None, unset_option("Nodes to split the data over.", "N", "all")
    ] = None,
    codec: Annotated[str | None, unset_option("As in `train`.", "adaptive|fp32|bf16|int8")] = None,
    compute: Annotated[str | None, unset_option("As in `train`.", "auto|fp32")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    scheduler: where.Scheduler = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
    device: where.Device = None,
    threads: where.Threads = None,
    scenario: where.Scenario = None,
) -> None:
    """Say what would go where, in how much memory and how fast. It reads no weights or data."""
    from hecopipe.client.options import as_spec
    from hecopipe.rpc.convert import to_fields

    here = {"device": device, "threads": threads, "scenario": scenario}
    options = {k: v for k, v in context.params.items() if k not in (*here, *_NOT_OF_THE_JOB)}
    spec, say = as_spec(options), StatusPrinter()
    nodes = spec.wanted_stages or spec.workers
    with (
        interruptible("nothing is changed"),
        where.cluster(scheduler, certs, insecure, nodes, model, here, say) as cluster,
    ):
        say("measuring the nodes and links")
        forecast = cluster.plan(model, **options)
    words = _words(forecast, is_default=bool(scheduler) and not nodes)
    print(json.dumps(to_fields(forecast), indent=2) if as_json else "\n\n".join(words))
    if not forecast.best:
        raise HecopipeError(
            "the model does not fit. Add a device, lower --seq-len, or use --frozen int8"
        )


def _words(forecast: Forecast, *, is_default: bool) -> Iterator[str]:
    for way in forecast.ways:
        if way.obstacle:
            yield printable(f"{way.kind.capitalize()}: it does not fit: {way.obstacle}.")
            continue
        title = f"{way.kind.capitalize()}: about {way.tokens_per_s:,.0f} tokens/s"
        if way.plan and way.kind == "pipeline":
            title += f", in {way.plan.microbatches} microbatches"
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
    if best := forecast.way(forecast.best):
        count = len(best.places)
        flags = f"--workers {count} --scheme dgd" if best.kind == "workers" else f"--stages {count}"
        if is_default:  # those flags would take the first nodes by name, not the fastest
            flags = "a job with neither --stages nor --workers takes that"
        others = [way.tokens_per_s for way in forecast.ways if way is not best]
        verdict = f"The best is {best}"
        if best.kind == "one device" and any(others):
            is_faster = best.tokens_per_s > max(others)
            verdict = f"One device would be {'faster' if is_faster else 'about as fast'}"
        yield printable(f"{verdict}: {flags}.")
