"""The nodes that hold one replica of a model, and the scheduler's links to them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Generic

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import HecopipeError
from hecopipe.core.tasks import FailureSignal, gather_or_cancel, run_guarded
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import Failure
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.node_client import Client
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.schema.spec import CarrierName
from hecopipe.schema.status import SCHEDULER, LinkStats
from hecopipe.storage.files import FileStore

_CLOSE_TIMEOUT_S = 2.0


class ReplicaGroup(Generic[Client]):
    """The nodes of one replica, a pipeline or one worker, which share a plan ID and fail as one."""

    exchange: Exchange  # set by `connect`

    def __init__(
        self, plan_id: int, members: Iterable[Member], client: type[Client], endpoint: Endpoint
    ) -> None:
        self.plan_id, self.members, self._endpoint = plan_id, list(members), endpoint
        self.nodes = {member.name: client.of(member, endpoint) for member in self.members}
        self.failure, self.cleanup = FailureSignal(), ExitStack()
        self.connected: dict[str, Client] = {}
        self.patience_s = 0.0  # for a link with no answer; it counts if it is over the usual
        for member in self.members:
            member.plan_id, member.patience_s = plan_id, 0.0

    def connect(
        self,
        names: Iterable[str],
        carrier: CarrierName,
        on_message: Callable[[str, Body], None],
        files: FileStore,
        checkpoints: CheckpointStore | None = None,
        patience_s: float = 0.0,
    ) -> None:
        """Start exchanging messages and files with these nodes, and release the others."""

        def receive(sender: str, body: Body, release: Callable[[], None]) -> None:
            release()
            if isinstance(body, Failure):
                self.failure.set(body.error(sender))
            else:
                on_message(sender, body)

        self.connected = {name: self.nodes[name] for name in names}
        self.keep_only(self.connected)
        addresses = {name: node.address for name, node in self.connected.items()}
        route = self._endpoint, self.plan_id, addresses, carrier
        self.exchange = Exchange(*route, files, checkpoints, receive, self.failure.set)
        self.patience_s = patience_s
        self.cleanup.enter_context(closing(self.exchange))

    def keep_only(self, names: Container[str]) -> None:
        """Release the other nodes. `members` changes in place, since the supervisor watches it."""
        for member in [member for member in self.members if member.name not in names]:
            member.plan_id = 0
            self.members.remove(member)

    def links(self) -> dict[str, Sequence[LinkStats]]:
        """Return each sender's link statistics, or nothing while every node is silent."""
        if not self.connected or all(member.state == "silent" for member in self.members):
            return {}
        infos = (member.info for member in self.members if member.info.epoch == self.plan_id)
        return {SCHEDULER: self.exchange.stats(), **{info.name: info.links for info in infos}}

    async def close(self) -> None:
        """End the plan. A node that this does not reach finds out from its next heartbeat."""
        self.cleanup.close()
        reachable = {m.name for m in self.members if m.state != "silent"} & self.connected.keys()
        for member in self.members:
            member.plan_id = 0
        with suppress(HecopipeError, asyncio.TimeoutError):
            calls = gather_or_cancel(self.nodes[name].close(self.plan_id) for name in reachable)
            # In a task of its own, since before Python 3.12 wait_for can swallow a cancellation.
            await run_guarded(asyncio.wait_for(calls, _CLOSE_TIMEOUT_S))
