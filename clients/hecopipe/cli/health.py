"""`hecopipe health`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe.cli.options import CertsFolder, Insecure
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Address, Trust


def health(
    address: Annotated[
        str | None,
        typer.Argument(
            help="A scheduler or a node.",
            metavar="[HOST:PORT]",
            show_default="the service that this environment's HECOPIPE_*LISTEN starts",
        ),
    ] = None,
    liveness: Annotated[
        bool, typer.Option("--liveness", help="Ask only if it works, whatever the network does.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Print each change.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait.", metavar="S", min=0.1)] = 3.0,
    certs: CertsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Ask whether a service is ready. The exit status is 0 if so, and else 1."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from hecopipe.rpc.channel import hints_at_certs, open_blocking_channel
    from hecopipe.rpc.server import LIVENESS

    target = _target(address, certs, insecure)
    request = health_pb2.HealthCheckRequest(service=LIVENESS if liveness else "")
    with open_blocking_channel(target) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            answers = stub.Watch(request) if watch else [stub.Check(request, timeout=timeout)]
            for answer in answers:
                print(answer.ServingStatus.Name(answer.status), flush=True)
        except grpc.RpcError as error:
            hint = ": has it the same --certs?" if hints_at_certs(error) and not watch else ""
            raise HecopipeError(f"{target} does not answer{hint}") from None
    raise typer.Exit(0 if answer.status == answer.SERVING else 1)


def _target(given: str | None, certs: Path | None, insecure: bool) -> Address:
    """Beside a service, as in its container, that is the one meant."""
    if given:
        return Trust.of(certs, insecure=insecure).parse(given)
    if probed := os.environ.get("HECOPIPE_HEALTH_LISTEN"):
        own = Address.parse(probed, insecure=True)
    else:
        listen = os.environ.get("HECOPIPE_LISTEN", DEFAULT_SCHEDULER)
        own = Trust.of(certs, insecure=True).parse(listen)
    if not own.port:
        raise InputError("the service takes a free port: give its address")
    return replace(own, host="localhost") if own.is_wildcard else own
