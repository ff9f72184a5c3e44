"""The `hecopipe generate` command."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import flag, open_cluster, option, select
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import StatusPrinter, printable


def generate(
    context: typer.Context,
    model: Annotated[
        str, option("Load this Hugging Face model, model folder or finished run.", "NAME|DIR")
    ],
    prompt: Annotated[str, option("Answer this text; - reads it from standard input.", "TEXT")],
    max_new_tokens: Annotated[int, option("Generate at most N tokens.", "N")] = 100,
    system: Annotated[str | None, option("Begin the chat with this system prompt.", "TEXT")] = None,
    raw: Annotated[bool, flag("raw", "Continue the prompt without a chat template.")] = False,
    temperature: Annotated[float | None, option("Sample at temperature X.", "X", "greedy")] = None,
    top_k: Annotated[int | None, option("Sample from the N likeliest tokens.", "N")] = None,
    top_p: Annotated[
        float | None, option("Sample from the likeliest tokens with total probability P.", "P")
    ] = None,
    repetition_penalty: Annotated[
        float | None, option("Penalize repeated tokens by X; 1 is no penalty.", "X", "the model's")
    ] = None,
    seed: Annotated[int | None, option("Seed the sampling with N.", "N", "random")] = None,
    stop: Annotated[list[str] | None, option("Stop before this text. Repeatable.", "TEXT")] = None,
    stages: shared.Stages = None,
    codec: shared.ServingCodec = "fp32",
    frozen: shared.ServingFrozen = "auto",
    carrier: shared.Carrier = None,
    cache_tokens: shared.CacheTokens = None,
    cluster: shared.OnCluster = None,
    state: shared.DeviceState = None,
    scheduler: shared.OptionalScheduler = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
    device: shared.Device = None,
    threads: shared.Threads = None,
    scenario: shared.Scenario = None,
) -> None:
    """Generate text with a model that is split over nodes. Only the continuation is printed."""
    from hecopipe.schema.serve_spec import GenerateSpec, ServeSpec, parse

    text = sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt
    chat: Any = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    sampling = select(context.params, [n for n in GenerateSpec.model_fields if n != "prompt"])
    loading, say = select(context.params, ServeSpec.model_fields), StatusPrinter()
    # Refuse bad options before any process is started.
    parse(GenerateSpec, sampling | ({"messages": chat} if system else {"prompt": text}))
    parse(ServeSpec, loading)
    with interruptible("nothing is changed"), open_cluster(context.params, stages, say) as nodes:
        loaded = nodes.load(model, on_progress=say, **loading)
        for token in loaded.stream(chat if system else text, **sampling):
            is_tty = sys.stdout.isatty()
            print(printable(token.text, keep="\n\t") if is_tty else token.text, end="", flush=True)
        print()
