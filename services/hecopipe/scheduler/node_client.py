"""The scheduler's calls to one of a node's services."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from hecopipe.errors import HecopipeError, SetbackError
from hecopipe.files import FileRef
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.link.link import GIVE_UP_S
from hecopipe.model_files import ModelRef
from hecopipe.rpc import retry
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.errors import error_from_status
from hecopipe.scheduler.registry import Member
from hecopipe.scheduler.tasks import all_of

Client = TypeVar("Client", bound="NodeClient")

_CLOSE_TIMEOUT_S = 2.0


class NodeClient:
    _stub: Any

    def __init__(self, name: str, address: Address, route: Address) -> None:
        """`address` is the node's own, and `route` is where the scheduler reaches it."""
        self.name, self.address, self._route = name, address, route

    @classmethod
    def of(cls: type[Client], member: Member, endpoint: Endpoint) -> Client:
        return cls(member.name, member.address, endpoint.route(member.name, member.address))

    async def send_model(
        self, exchange: Exchange, folder: Path, missing: list[FileRef], note: Callable[[str], None]
    ) -> None:
        exchange.connect(self.name)
        if missing:
            megabytes = sum(file.size for file in missing) / 1e6
            note(f"sending the model ({megabytes:,.1f} MB) to node {self.name}")
        for file in missing:
            await exchange.send_file(self.name, folder / file.name, file)

    async def _call(self, method: str, request: Message) -> Any:
        """Every method is safe to repeat, so a broken connection only means another try."""
        patience = retry.Patience(GIVE_UP_S)
        while True:
            try:
                async with open_channel(self._route) as channel:
                    return await getattr(self._stub(channel), method)(request)
            except grpc.RpcError as error:
                if not retry.is_broken(error):
                    problem = error_from_status(error, f"node {self.name}: ")
                    problem.node = self.name
                    raise problem from None
            if not patience.allows_another_try():
                raise SetbackError(
                    f"the scheduler cannot reach node {self.name} at {self.address}: "
                    "check that node's --listen and --advertise",
                    self.name,
                )
            await asyncio.sleep(retry.PAUSE_S)


def files_named(model: ModelRef, named: Iterable[Any]) -> list[FileRef]:
    """Only the model's own: a node does not choose what it is sent."""
    hashes = {file.sha256 for file in named}
    return [file for file in model.files if file.sha256 in hashes]


async def try_to_close(calls: Iterable[Awaitable[None]]) -> None:
    """A node that this does not reach finds out from its next heartbeat."""
    with suppress(HecopipeError, asyncio.TimeoutError):
        await asyncio.wait_for(all_of(calls), _CLOSE_TIMEOUT_S)
