"""The scheduler's calls to one of a node's services."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from hecopipe.core.errors import RetryableError
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.link.link import GIVE_UP_S
from hecopipe.rpc import retry
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.errors import error_from_status
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.schema.status import size
from hecopipe.storage.files import FileRef

Client = TypeVar("Client", bound="NodeClient")

_QUICK_BYTES = 5_000_000


class NodeClient(ABC):
    _stub: Any

    def __init__(self, member: Member, route: Address) -> None:
        """Call the node at `route`, which differs from its address under the link emulator."""
        self.name, self.address, self._route = member.name, member.address, route
        self._member = member

    @classmethod
    def of(cls: type[Client], member: Member, endpoint: Endpoint) -> Client:
        return cls(member, endpoint.route(member.name, member.address))

    async def send_model(
        self,
        exchange: Exchange,
        missing: Mapping[FileRef, Path],
        note: Callable[[str], None],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        exchange.connect(self.name)
        sent, total = 0, sum(file.size for file in missing)
        if missing:
            note(f"sending the model ({size(total)}) to node {self.name}")
        for file, path in missing.items():
            await exchange.send_file(self.name, path, file)
            if total > _QUICK_BYTES:
                progress(f"node {self.name} has {size(sent := sent + file.size)} of {size(total)}")

    @abstractmethod
    async def close(self, plan_id: int) -> None: ...

    async def _call(self, method: str, request: Message) -> Any:
        """Call an RPC, and retry it if the connection breaks. Every RPC is idempotent."""
        budget = retry.RetryBudget(GIVE_UP_S)
        while True:
            try:
                async with open_channel(self._route) as channel:
                    return await getattr(self._stub(channel), method)(request)
            except grpc.RpcError as error:
                if not retry.is_broken(error):
                    problem = error_from_status(error, f"node {self.name}: ")
                    problem.node = self.name
                    raise problem from None
            if self._member.state == "silent":  # the registry decides how long that may last
                budget.on_answer()
            if not budget.allows_another_try():
                raise RetryableError(
                    f"the scheduler cannot reach node {self.name} at {self.address}: "
                    "check that node's --listen and --advertise",
                    self.name,
                )
            await asyncio.sleep(retry.PAUSE_S)


def files_named(offered: Iterable[FileRef], named: Iterable[Any]) -> list[FileRef]:
    """Return the `offered` files that a node has `named`, so that it can ask for no others."""
    hashes = {file.sha256 for file in named}
    return [file for file in offered if file.sha256 in hashes]
