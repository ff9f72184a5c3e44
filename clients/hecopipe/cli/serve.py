"""The `hecopipe serve` command."""

from __future__ import annotations

import signal
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option, open_cluster, select
from hecopipe.cli.terminal import StatusPrinter, printable
from hecopipe.core.errors import HecopipeError


def serve(
    context: typer.Context,
    model: Annotated[
        list[str],
        env_option(
            "model",
            "Serve this Hugging Face model, model folder or finished run. Repeat it for more LoRA "
            "runs of one base.",
            "NAME|DIR",
        ),
    ],
    listen: Annotated[
        str, env_option("listen", "Serve plain HTTP at this address.", "HOST:PORT")
    ] = "127.0.0.1:7490",
    api_key: Annotated[
        str | None,
        env_option("api-key", "Answer only requests with this key. Needed beyond loopback.", "KEY"),
    ] = None,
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
    """Serve the OpenAI API for a model that is split over nodes."""
    from hecopipe.api import server
    from hecopipe.api.app import Api
    from hecopipe.client.catalog import Offer
    from hecopipe.client.model_names import short_name
    from hecopipe.schema.serve_spec import ServeSpec, parse

    spec, say = parse(ServeSpec, select(context.params, ServeSpec.model_fields)), StatusPrinter()
    offer = Offer.of(model)
    listener, address = server.bind(listen, api_key or "")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listener, ExitStack() as stack:
        flags = context.params | {"model": offer.folder}
        nodes = stack.enter_context(open_cluster(flags, stages, say))
        models = offer.load(nodes, spec, say, stays=True)
        api = Api(models, {name: short_name(name) for name in model}, api_key or "")
        say(f"serving {printable(', '.join(models))}")
        print(f"listening on http://{address}/v1", flush=True)
        try:
            server.run(api.app(), listener)
        finally:
            with suppress(HecopipeError):
                for loaded in [*models.values()][:1] if scheduler or cluster else ():
                    loaded.unload()
