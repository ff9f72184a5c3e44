"""Running one request on the workers: dispatching its tasks until the results can be decoded."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections import defaultdict, deque
from dataclasses import replace
from typing import TYPE_CHECKING

from hecopipe.gradcode.decoder import DecodedGradient, Decoder
from hecopipe.gradcode.messages import RequestEnd, Task, WorkRequest
from hecopipe.gradcode.ranks import rotated
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.training.coded.pool import Replica, WorkerPool

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion

# A wait is reported once it is this long, and this many times as long as the usual request.
_NOTABLE_S, _NOTABLE_TIMES = 5.0, 3.0
_FIRST_NOTABLE_S = 30.0
_STANDBY_TIMES = 1.5


class RequestRunner:
    def __init__(self, job: Job, pool: WorkerPool) -> None:
        self._job, self._pool = job, pool
        self._recent_s: dict[bool, deque[float]] = defaultdict(lambda: deque(maxlen=5))

    async def run(
        self, decoder: Decoder, request: WorkRequest, version: WeightVersion
    ) -> DecodedGradient | None:
        """Return what the decoder makes of the results, or None if the training must pause."""
        started, status = time.monotonic(), self._job.status
        recent_s = self._recent_s[request.evaluates]
        usual_s = statistics.median(recent_s) if recent_s else _FIRST_NOTABLE_S / _NOTABLE_TIMES
        notable_at = started + max(_NOTABLE_S, _NOTABLE_TIMES * usual_s)
        tasks, given = list(request.duties), dict[tuple[Replica, Task], None]()

        def dispatch(wanted: list[Task]) -> None:
            new: dict[Replica, list[Task]] = defaultdict(list)
            for task in wanted:
                if (replica := self._pool.ranks.get(task.seat)) and (replica, task) not in given:
                    given[replica, task] = None
                    new[replica].append(task)
            for replica, own in new.items():
                assert replica.dispatcher is not None
                ordered = tuple(rotated(own, request.step))
                replica.dispatcher.assign(replace(request, duties=ordered), version)

        standby = self._standby(decoder, request)
        dispatch([task for task in tasks if task not in standby])
        while (decoded := decoder.decode()) is None:
            if self._job.should_stop.is_set() or self._pool.error:
                return None
            tasks += decoder.extra_tasks()
            awaited = decoder.awaited()
            if time.monotonic() > started + _STANDBY_TIMES * usual_s:
                standby = []
            dispatch([task for task in tasks if task.seat in awaited and task not in standby])
            if time.monotonic() > notable_at:
                self._report_wait(request, awaited)
            # Not wait_for, which before Python 3.12 can swallow a cancellation.
            timer = asyncio.get_running_loop().call_later(1, self._pool.changed.notify)
            await self._pool.changed.wait()
            timer.cancel()
        recent_s.append(time.monotonic() - started)
        self._job.enter(status.state, status.detail)
        end = RequestEnd(request.round + 1, request.step + (not request.evaluates))
        for dispatcher in filter(None, dict.fromkeys(replica.dispatcher for replica, _ in given)):
            dispatcher.end_request(end)
        return decoded

    def _standby(self, decoder: Decoder, request: WorkRequest) -> list[Task]:
        """Return the further tasks of pipelines with several ranks, if the first ones may do.

        Unlike a single node, a pipeline takes a while to give a gradient up.
        """
        own: dict[Replica, list[Task]] = defaultdict(list)
        for task in request.duties:
            if (replica := self._pool.ranks.get(task.seat)) and replica.is_present:
                own[replica] += [task] if len(replica.members) > 1 else []
        firsts = [rotated(each, request.step)[0] for each in own.values() if each]
        if len(firsts) == sum(map(len, own.values())):
            return []
        is_enough = decoder.scheme.weigh([task.seat for task in firsts])
        return [t for each in own.values() for t in each if t not in firsts] if is_enough else []

    def _report_wait(self, request: WorkRequest, awaited: list[int]) -> None:
        ranks = self._pool.ranks
        names = dict.fromkeys(ranks[r].name if r in ranks else "a new worker" for r in awaited)
        what = "evaluation" if request.evaluates else f"step {request.step}"
        text = f"{what} is waiting for {', '.join(names)}"
        if text != self._job.status.detail:
            self._job.note(text)
            self._job.update(detail=text)
