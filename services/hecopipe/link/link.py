"""A link's sending end: the HARQ sender, driven by the event loop."""

from __future__ import annotations

import asyncio
import math
import secrets
from collections.abc import Callable
from functools import partial

from hecopipe.core.errors import PeerError, RetryableError, describe
from hecopipe.harq.congestion import STREAM, PathKind
from hecopipe.harq.outgoing import Priority
from hecopipe.harq.packets import Buffer
from hecopipe.harq.sender import Sender
from hecopipe.link.carriers import Carriers
from hecopipe.link.sealing import SECRET_BYTES
from hecopipe.rpc.address import Address
from hecopipe.schema.spec import CarrierName
from hecopipe.schema.status import LinkStats
from hecopipe.v1 import link_pb2

# Longer than the scheduler's default wait for a silent node, which gives the clearer error.
GIVE_UP_S = 60.0
_TROUBLE_S = 5.0
_FULL_BYTES = 32 << 20


class LinkError(RetryableError):
    """A link has failed. Unacknowledged messages may have arrived, but none arrives twice."""


class Link:
    """Delivers messages to one peer: exactly once, intact, and in any order."""

    def __init__(
        self,
        sender: str,
        peer: str,
        address: Address,
        carrier: CarrierName,
        on_wire: Callable[[int], None] = lambda size: None,
        *,
        coded: bool = True,
    ) -> None:
        self.peer, self._address = peer, address
        self.gives_up = True  # after GIVE_UP_S without an answer
        self._loop = asyncio.get_running_loop()
        hello = link_pb2.Hello(
            sender=sender,
            session=secrets.randbits(64),
            udp_secret=secrets.token_bytes(SECRET_BYTES),
        )
        self._sender = Sender(hello.session, STREAM, coded=coded)
        self._carriers = Carriers(
            address, carrier, hello, self._sender.flight, self._on_packet, self._on_path, on_wire
        )
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._watchdog = self._loop.call_later(1, self._check_silence)
        self._error: LinkError | None = None
        self._task = self._loop.create_task(self._run())

    @property
    def is_open(self) -> bool:
        return self._error is None

    @property
    def is_full(self) -> bool:
        """Whether to wait for a delivery before sending more. It is thread-safe."""
        return self._sender.queued_bytes > _FULL_BYTES

    @property
    def empty_rtt_s(self) -> float:
        """The minimum RTT, which excludes queueing delay, or 0 before the first sample."""
        min_rtt_s = self._sender.flight.congestion.min_rtt_s
        return min_rtt_s if min_rtt_s < math.inf else 0.0

    def set_channel_full(self, is_full: bool) -> None:
        self._sender.channel_is_full = is_full

    def send(self, message: Buffer, priority: Priority) -> asyncio.Future[None]:
        """Queue a message, and return a future that ends on delivery or with a LinkError.
        Cancelling the future withdraws the message, unless all of it has been sent."""
        delivered = self._loop.create_future()
        if self._error:
            delivered.set_exception(self._error)
            return delivered
        number = self._sender.submit(self._loop.time(), message, priority)
        self._futures[number] = delivered
        delivered.add_done_callback(partial(self._forget, number))
        self._pump()
        return delivered

    def stats(self) -> LinkStats:
        sender, now, silent_s = self._sender, self._loop.time(), self._silent_s()
        waits = [now - message.submitted_at for message in sender.messages.values()]
        byte_s = sum((now - m.submitted_at) * len(m.data) for m in sender.messages.values())
        trouble = "UDP does not pass; using gRPC" if self._carriers.udp_is_blocked else ""
        return LinkStats(
            peer=self.peer,
            carrier=self._carriers.current,
            queue_messages=len(waits),
            queue_bytes=sender.queued_bytes,
            queue_wait_s=max(waits, default=0.0),
            queue_message_s=sender.totals.finished_wait_s + sum(waits),
            queue_byte_s=sender.totals.finished_byte_s + byte_s,
            rate_mbit=sender.flight.congestion.rate * 8e-6,
            rtt_s=sender.flight.rtt_s,
            loss=sender.flight.loss.share,
            delivered_bytes=sender.totals.delivered_bytes,
            repair_bytes=sender.totals.repair_bytes,
            silent_s=silent_s,
            trouble="no answer; still trying" if silent_s > _TROUBLE_S else trouble,
        )

    def close(self) -> None:
        """Close the link, and cancel the messages that are not delivered yet."""
        self._stop("it was closed")
        for future in self._futures.values():
            future.cancel()

    async def _run(self) -> None:
        try:
            await self._carriers.run()
        except Exception as error:
            self.fail(describe(error))

    def _pump(self) -> None:
        if self._error or not self._carriers.current:
            return
        if packets := self._sender.packets(self._loop.time()):
            self._carriers.send(packets, self._sender.stream_write_bytes)
        deadline = self._sender.deadline()
        # Only move the timer earlier: firing too soon is cheaper than moving it each time.
        if deadline < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(max(deadline, self._loop.time()), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._pump()

    def _on_packet(self, packet: bytes) -> None:
        try:
            delivered = self._sender.on_feedback(self._loop.time(), packet)
        except PeerError as error:
            self.fail(str(error))
            return
        for number in delivered:
            future = self._futures.get(number)
            if future and not future.done():
                future.set_result(None)
        self._pump()

    def _on_path(self, path: PathKind) -> None:
        self._sender.use_path(path)
        self._pump()

    def _forget(self, number: int, future: asyncio.Future[None]) -> None:
        del self._futures[number]
        if future.cancelled() and self._sender.cancel(self._loop.time(), number):
            self._pump()

    def _silent_s(self) -> float:
        now, oldest = self._loop.time(), next(iter(self._sender.messages.values()), None)
        if oldest is None:
            return 0.0
        if not self._carriers.current:
            return now - oldest.submitted_at
        return self._sender.flight.silent_s(now)

    def _check_silence(self) -> None:
        if self.gives_up and self._silent_s() > GIVE_UP_S:
            self.fail(f"no answer for {GIVE_UP_S:.0f} s; is that address reachable from here?")
        elif self.gives_up:
            self._watchdog = self._loop.call_later(1, self._check_silence)

    def fail(self, cause: str) -> None:
        error = self._stop(cause)
        for future in self._futures.values():
            if not future.done():
                future.set_exception(error)

    def _stop(self, cause: str) -> LinkError:
        if self._error is None:
            text = f"the link to {self.peer} at {self._address} failed: {cause}"
            self._error = LinkError(text, self.peer)
            self._task.cancel()
            self._watchdog.cancel()
        return self._error
