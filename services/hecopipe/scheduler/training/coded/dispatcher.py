"""Sending requests to one worker, one at a time, so that a slow worker gets only the newest."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.messages import RequestEnd, WorkRequest, WorkResult
from hecopipe.link.exchange import Exchange

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion


class RoundTrip(NamedTuple):
    """The time and the bytes of a request's weights going down, and of its result coming up."""

    link_s: float  # beyond the round trip of an empty link
    down_bytes: int
    up_bytes: int
    held_s: float


class TaskDispatcher:
    def __init__(
        self, name: str, exchange: Exchange, compute: ComputeThread, version: WeightVersion | None
    ) -> None:
        """Send to a worker that has the weights `version`, or unknown weights if that is None."""
        self.name, self._exchange, self._compute, self._version = name, exchange, compute, version
        self.link = exchange.connect(name)
        self._next: asyncio.Queue[tuple[WorkRequest, WeightVersion]] = asyncio.Queue(1)
        self._acked = asyncio.Event()
        self._end_sent: asyncio.Future[None] | None = None
        self._sent: dict[int, tuple[float, int]] = {}  # by request ID: when, and the update's bytes
        self._update_sizes: list[int] = []

    def assign(self, request: WorkRequest, version: WeightVersion) -> None:
        if self._next.full() and (unsent := self._next.get_nowait()[0]).round == request.round:
            request = replace(request, duties=unsent.duties + request.duties)
        self._next.put_nowait((request, version))

    def end_request(self, end: RequestEnd) -> None:
        if self._next.full():
            self._next.get_nowait()
        if self._end_sent is None or self._end_sent.done():  # so none pile up in an outage
            self._end_sent = self._exchange.send(self.name, end)

    def on_ack(self) -> None:
        self._acked.set()

    def trip_of(self, result: WorkResult) -> RoundTrip | None:
        if result.round not in self._sent:
            return None
        sent_at, down_bytes = self._sent.pop(result.round)
        link_s = max(0.0, time.monotonic() - sent_at - result.held_s - self.link.empty_rtt_s)
        return RoundTrip(link_s, down_bytes, sum(map(len, result.pieces)), result.held_s)

    def take_update_sizes(self) -> list[int]:
        """Return the bytes of each weight update that was sent since the last call."""
        sizes, self._update_sizes = self._update_sizes, []
        return sizes

    async def run(self) -> NoReturn:
        while True:
            request, version = await self._next.get()
            size = 0
            if version is not self._version:
                update = await self._compute.call(partial(version.update_from, self._version))
                request, self._version = replace(request, update=update), version
                self._update_sizes.append(size := sum(map(len, update.pieces)))
            if request.round not in self._sent:
                self._sent = dict([*self._sent.items()][-1:])
                self._sent[request.round] = time.monotonic(), size
            self._acked.clear()
            self.link.set_channel_full(request.channel_is_full)
            self._exchange.send(self.name, request)
            await self._acked.wait()
