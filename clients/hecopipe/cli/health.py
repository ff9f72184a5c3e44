"""The `hecopipe health` command."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import argument, flag, option
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.rpc.address import DEFAULT_SCHEDULER, Address, Trust


def health(
    address: Annotated[
        str | None,
        argument(
            "Check the scheduler or node at this address.",
            "HOST:PORT",
            "a paired device's node, HECOPIPE_HEALTH_LISTEN, or else HECOPIPE_LISTEN",
        ),
    ] = None,
    liveness: Annotated[
        bool, flag("liveness", "Check only that the process works, whatever the network does.")
    ] = False,
    watch: Annotated[bool, flag("watch", "Keep running, and print each change.")] = False,
    timeout: Annotated[float, option("Wait S seconds for the answer.", "S", min=0.1)] = 3.0,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Check whether a service is ready. The exit status is 0 if it is, and 1 if not."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from hecopipe.rpc.channel import hints_at_certs, open_blocking_channel
    from hecopipe.rpc.server import LIVENESS

    target = _target(address, certs, insecure, state)
    request = health_pb2.HealthCheckRequest(service=LIVENESS if liveness else "")
    with open_blocking_channel(target) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            answers = stub.Watch(request) if watch else [stub.Check(request, timeout=timeout)]
            for answer in answers:
                print(answer.ServingStatus.Name(answer.status), flush=True)
        except grpc.RpcError as error:
            hint = ": does it use the same --certs?" if hints_at_certs(error) and not watch else ""
            raise HecopipeError(f"{target} does not answer{hint}") from None
    raise typer.Exit(0 if answer.status == answer.SERVING else 1)


def _target(given: str | None, certs: Path | None, insecure: bool, state: Path | None) -> Address:
    """Return the given address, or else that of the service that this environment configures."""
    from hecopipe.membership.device import NODE_OFFSET, Device

    if given:
        return Trust.of(certs, insecure=insecure).parse(given)
    if not (certs or insecure) and (device := Device.find(state)):
        return replace(own := device.own_address(), port=own.port + NODE_OFFSET)
    if probed := os.environ.get("HECOPIPE_HEALTH_LISTEN"):
        own = Address.parse(probed, insecure=True)
    else:
        listen = os.environ.get("HECOPIPE_LISTEN", DEFAULT_SCHEDULER)
        own = Trust.of(certs, insecure=True).parse(listen)
    if not own.port:
        raise InputError("the service listens on a port that it chose: give its HOST:PORT")
    return replace(own, host="localhost") if own.is_wildcard else own
