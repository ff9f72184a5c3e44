"""Running one request on the workers: handing out its tasks until the decoder has enough."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hecopipe.core.tasks import Notifier
from hecopipe.gradcode.decoder import DecodedGradient, Decoder
from hecopipe.gradcode.messages import RequestEnd, Task, WorkRequest
from hecopipe.gradcode.ranks import rotated
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.training.coded.pool import Replica

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion

# A wait is reported once it is this long, and this many times as long as the usual request.
_NOTABLE_S, _NOTABLE_TIMES = 5.0, 3.0
_FIRST_NOTABLE_S = 30.0


class RequestRunner:
    def __init__(
        self, job: Job, ranks: Callable[[], Mapping[int, Replica]], must_pause: Callable[[], bool]
    ) -> None:
        self._job, self._ranks, self._must_pause = job, ranks, must_pause
        self.changed = Notifier()  # a result has come, or a rank has another worker
        self._recent_s: dict[bool, deque[float]] = defaultdict(lambda: deque(maxlen=5))

    async def run(
        self, decoder: Decoder, request: WorkRequest, version: WeightVersion
    ) -> DecodedGradient | None:
        """Return what the decoder makes of the results, or None if the training must pause."""
        started, status = time.monotonic(), self._job.status
        recent_s = self._recent_s[request.evaluates]
        usual_s = statistics.median(recent_s) if recent_s else _FIRST_NOTABLE_S / _NOTABLE_TIMES
        notable_at = started + max(_NOTABLE_S, _NOTABLE_TIMES * usual_s)
        tasks, given = list(request.duties), set[tuple[Replica, Task]]()
        self._hand_out(request, version, tasks, given)
        while (decoded := decoder.decode()) is None:
            if self._must_pause():
                return None
            tasks += decoder.extra_tasks()
            awaited = decoder.awaited()
            self._hand_out(request, version, [t for t in tasks if t.seat in awaited], given)
            if time.monotonic() > notable_at:
                self._report_wait(request, awaited)
            # Not wait_for, which before Python 3.12 can swallow a cancellation.
            timer = asyncio.get_running_loop().call_later(1, self.changed.notify)
            await self.changed.wait()
            timer.cancel()
        recent_s.append(time.monotonic() - started)
        self._job.enter(status.state, status.detail)
        end = RequestEnd(request.round + 1, request.step + (not request.evaluates))
        for dispatcher in filter(None, {replica.dispatcher for replica, _ in given}):
            dispatcher.end_request(end)
        return decoded

    def _hand_out(
        self,
        request: WorkRequest,
        version: WeightVersion,
        tasks: list[Task],
        given: set[tuple[Replica, Task]],
    ) -> None:
        new: dict[Replica, list[Task]] = defaultdict(list)
        for task in tasks:
            if (replica := self._ranks().get(task.seat)) and (replica, task) not in given:
                given.add((replica, task))
                new[replica].append(task)
        for replica, own in new.items():
            assert replica.dispatcher is not None
            duties = tuple(rotated(own, request.step))
            replica.dispatcher.assign(replace(request, duties=duties), version)

    def _report_wait(self, request: WorkRequest, awaited: list[int]) -> None:
        ranks = self._ranks()
        names = dict.fromkeys(ranks[r].name if r in ranks else "a new worker" for r in awaited)
        what = "evaluation" if request.evaluates else f"step {request.step}"
        text = f"{what} is waiting for {', '.join(names)}"
        if text != self._job.status.detail:
            self._job.note(text)
            self._job.update(detail=text)
