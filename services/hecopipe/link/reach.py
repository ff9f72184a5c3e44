"""Checking whether this service can reach another, and if not, what is in the way."""

from __future__ import annotations

import asyncio
import time
from contextlib import closing
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hecopipe.link.endpoint import Endpoint
from hecopipe.link.link import LinkError
from hecopipe.link.probe import send_filler
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import hints_at_certs, open_channel
from hecopipe.schema.forecast import PathCheck
from hecopipe.schema.status import SCHEDULER
from hecopipe.v1 import node_pb2, node_pb2_grpc

PATIENCE_S = 3.0
_FULL_PACKETS_BYTES = 4096


async def reach(endpoint: Endpoint, peer: str, address: Address, *, by_udp: bool) -> PathCheck:
    ends, started = (endpoint.name, peer, str(address)), time.monotonic()
    if problem := await _check_grpc(peer, endpoint.route(peer, address)):
        return PathCheck(*ends, grpc_problem=problem)
    if not by_udp:
        return PathCheck(*ends, rtt_s=time.monotonic() - started)
    with closing(endpoint.open(peer, address, "udp")) as link:
        try:
            await asyncio.wait_for(send_filler(link, _FULL_PACKETS_BYTES), PATIENCE_S)
        except (asyncio.TimeoutError, LinkError):
            return PathCheck(*ends, udp_problem="no answer")
        return PathCheck(*ends, rtt_s=link.empty_rtt_s)


async def _check_grpc(peer: str, address: Address) -> str:
    """Call `peer` over gRPC, and return what went wrong, or "" if nothing did."""
    try:
        async with open_channel(address) as channel:
            if peer == SCHEDULER:
                health: Any = health_pb2_grpc.HealthStub(channel)
                await health.Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE_S)
                return ""
            stub = node_pb2_grpc.NodeStub(channel)
            found = await stub.Identify(node_pb2.IdentifyRequest(), timeout=PATIENCE_S)
    except grpc.RpcError as error:
        details = (error.details() or "").lower()
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return "something else answers there"
        if "refused" in details:
            return "the connection is refused"
        if "resol" in details or "lookup" in details:
            return "the name is unknown"
        return "the certificates differ" if hints_at_certs(error) else "no answer"
    # On another machine, the same Docker bridge address may belong to another container.
    return "" if found.name == peer else f"node {found.name[:100]} answers there"
