"""Running one round on the crew: handing out its duties until the decoder has enough."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hecopipe.gradcode.decoder import Decoder, Mix
from hecopipe.gradcode.messages import Duty, Notice, Order
from hecopipe.gradcode.seating import in_turn
from hecopipe.scheduler.coded.crew import Hand
from hecopipe.scheduler.job import Job, StopRequested

if TYPE_CHECKING:
    from hecopipe.training.coded.master import Version

# A wait is told of once it is this long, and this many times the usual round.
_NOTABLE_S, _NOTABLE_TIMES = 5.0, 3.0
_FIRST_NOTABLE_S = 30.0


class Rounds:
    def __init__(self, job: Job, seated: Callable[[], Mapping[int, Hand]]) -> None:
        self._job, self._seated = job, seated
        self._news = asyncio.Event()
        self._recent_s: dict[bool, deque[float]] = defaultdict(lambda: deque(maxlen=5))

    def on_news(self) -> None:
        """A reply has come, or a seat has changed hands."""
        self._news.set()

    async def run(self, decoder: Decoder, order: Order, version: Version) -> Mix:
        started, status = time.monotonic(), self._job.status
        recent_s = self._recent_s[order.evaluates]
        usual_s = statistics.median(recent_s) if recent_s else _FIRST_NOTABLE_S / _NOTABLE_TIMES
        notable_at = started + max(_NOTABLE_S, _NOTABLE_TIMES * usual_s)
        duties, given = list(order.duties), set[tuple[Hand, Duty]]()
        self._hand_out(order, version, duties, given)
        while (mix := decoder.decode()) is None:
            if self._job.should_stop.is_set():
                raise StopRequested
            duties += decoder.extra_duties()
            awaited = decoder.awaited()
            self._hand_out(order, version, [d for d in duties if d.seat in awaited], given)
            if time.monotonic() > notable_at:
                self._tell_of_wait(order, awaited)
            self._news.clear()
            # Not wait_for, which before Python 3.12 can swallow a cancellation.
            timer = asyncio.get_running_loop().call_later(1, self._news.set)
            await self._news.wait()
            timer.cancel()
        recent_s.append(time.monotonic() - started)
        self._job.enter(status.state, status.detail)
        notice = Notice(order.round + 1, order.step + (not order.evaluates))
        for courier in filter(None, {hand.courier for hand, _ in given}):
            courier.end_round(notice)
        return mix

    def _hand_out(
        self, order: Order, version: Version, duties: list[Duty], given: set[tuple[Hand, Duty]]
    ) -> None:
        new: dict[Hand, list[Duty]] = defaultdict(list)
        for duty in duties:
            if (hand := self._seated().get(duty.seat)) and (hand, duty) not in given:
                given.add((hand, duty))
                new[hand].append(duty)
        for hand, own in new.items():
            assert hand.courier is not None
            hand.courier.assign(replace(order, duties=tuple(in_turn(own, order.step))), version)

    def _tell_of_wait(self, order: Order, awaited: list[int]) -> None:
        seated, status = self._seated(), self._job.status
        names = dict.fromkeys(seated[s].name if s in seated else "a new worker" for s in awaited)
        what = "evaluation" if order.evaluates else f"step {order.step}"
        text = f"{what} is waiting for {', '.join(names)}"
        if text != status.detail:
            self._job.note(text)
            self._job.update(detail=text)
