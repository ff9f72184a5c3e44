"""`hecopipe generate`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from hecopipe.cli import where
from hecopipe.cli.options import CertsFolder, Insecure, unset_option
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import StatusPrinter, printable


def generate(
    model: Annotated[
        str, typer.Option(help="A Hugging Face name, a folder, or a run's.", metavar="NAME|DIR")
    ],
    prompt: Annotated[str, typer.Option(help="With -, from standard input.", metavar="TEXT")],
    max_new_tokens: Annotated[int, typer.Option(help="At most so many.", metavar="N")] = 100,
    system: Annotated[str | None, unset_option("A system prompt.", "TEXT")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the model's chat template.")
    ] = False,
    temperature: Annotated[float | None, unset_option("Sample.", "X", "greedy")] = None,
    top_k: Annotated[int | None, unset_option("Sample from the likeliest.", "N")] = None,
    top_p: Annotated[float | None, unset_option("Sample from this much probability.", "P")] = None,
    repetition_penalty: Annotated[
        float | None, unset_option("Over 1 repeats less.", "X", "the model's")
    ] = None,
    seed: Annotated[int | None, unset_option("For sampling.", "N", "a random one")] = None,
    stop: Annotated[list[str] | None, unset_option("End before this. Repeatable.", "TEXT")] = None,
    stages: where.Stages = None,
    codec: Annotated[
        str, typer.Option(help="Only fp32 is exact.", metavar="fp32|bf16|int8|adaptive")
    ] = "fp32",
    frozen: Annotated[
        str, typer.Option(help="What weights are kept in.", metavar="auto|fp32|bf16|fp16|int8")
    ] = "auto",
    carrier: Annotated[str | None, unset_option("What carries the links.", "auto|grpc|udp")] = None,
    cache_tokens: Annotated[
        int | None, unset_option("Room for all requests' tokens.", "N", "4,096")
    ] = None,
    scheduler: where.Scheduler = None,
    certs: CertsFolder = None,
    insecure: Insecure = False,
    device: where.Device = None,
    threads: where.Threads = None,
    scenario: where.Scenario = None,
) -> None:
    """Stream a model's answer through the stages. It prints only the continuation."""
    from hecopipe.schema.serve_spec import GenerateSpec, ServeSpec, parse

    text = sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt
    turns = (
        [{"role": "system", "content": system}, {"role": "user", "content": text}]
        if system
        else None
    )
    sampling = {
        "max_new_tokens": max_new_tokens, "raw": raw, "temperature": temperature, "top_k": top_k,
        "top_p": top_p, "repetition_penalty": repetition_penalty, "seed": seed, "stop": stop or (),
    }  # fmt: skip
    loading = {
        "stages": stages,
        "codec": codec,
        "frozen": frozen,
        "carrier": carrier,
        "cache_tokens": cache_tokens,
    }
    # Before any process is started.
    parse(GenerateSpec, sampling | ({"messages": turns} if turns else {"prompt": text}))
    parse(ServeSpec, loading)
    say, here = StatusPrinter(), {"device": device, "threads": threads, "scenario": scenario}
    with (
        interruptible("nothing is changed"),
        where.cluster(scheduler, certs, insecure, stages, model, here, say) as cluster,
    ):
        loaded = cluster.load(model, on_progress=say, **loading)  # type: ignore[arg-type]
        for token in loaded.stream(turns or text, **sampling):  # type: ignore[arg-type]
            is_seen = sys.stdout.isatty()
            print(printable(token.text, keep="\n\t") if is_seen else token.text, end="", flush=True)
        print()
