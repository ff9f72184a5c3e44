"""Checking that the scheduler and the nodes can reach each other, in each direction."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from itertools import permutations
from typing import NoReturn

import grpc

from hecopipe.link.endpoint import Endpoint
from hecopipe.link.reach import PATIENCE_S, reach
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.convert import from_message
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.state.job import Job
from hecopipe.schema.forecast import PathCheck
from hecopipe.schema.status import SCHEDULER
from hecopipe.v1 import node_pb2, node_pb2_grpc

_ALL_PAIRS_UP_TO = 16
_POLL_S = 0.5


async def check_paths(
    members: Sequence[Member], endpoint: Endpoint, *, by_udp: bool, of: Collection[Member] = ()
) -> list[PathCheck]:
    """Check all paths at once, or only those that begin or end at one `of` these nodes.

    A node that cannot be reached has only the scheduler's path to it in the result.
    """

    async def ask(sender: Member, peer: Member | None) -> PathCheck | None:
        name, address = (peer.name, str(peer.address)) if peer else (SCHEDULER, "")
        request = node_pb2.ReachRequest(peer=name, address=address, by_udp=by_udp)
        try:
            async with open_channel(endpoint.route(sender.name, sender.address)) as channel:
                stub = node_pb2_grpc.NodeStub(channel)
                response = await stub.Reach(request, timeout=(1.5 + by_udp) * PATIENCE_S)
        except grpc.RpcError:
            return None
        check = from_message(PathCheck, response.check)
        return check if check.sender == sender.name else None

    chosen = of or members
    stages = [member for member in members if member.info.role != "worker"]
    pairs = permutations(stages if len(stages) <= _ALL_PAIRS_UP_TO else (), 2)
    checks = await asyncio.gather(
        *(reach(endpoint, each.name, each.address, by_udp=by_udp) for each in chosen),
        *(ask(each, None) for each in chosen),
        *(ask(a, b) for a, b in pairs if a in chosen or b in chosen),
    )
    return list(filter(None, checks))


async def warn_of_paths(job: Job, registry: Registry, endpoint: Endpoint) -> NoReturn:
    """Note each new node's broken paths at once, since a link gives up only after a minute."""
    known = set[tuple[str, str]]()
    between_nodes = not job.spec.workers or job.spec.has_pipelined_workers
    while True:
        members = registry.present()
        if new := [m for m in members if (m.name, m.info.address) not in known]:
            known.update((m.name, m.info.address) for m in new)
            for check in await check_paths(members * between_nodes, endpoint, by_udp=False, of=new):
                if check.trouble:
                    job.note(check.trouble)
        await asyncio.sleep(_POLL_S)
