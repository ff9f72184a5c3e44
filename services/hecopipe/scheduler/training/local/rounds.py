"""Averaging the workers' changes, round after round, while they go on training."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.training.local.pool import LocalPool
from hecopipe.scheduler.training.local.replica import Answer, Base
from hecopipe.schema.spec import MAX_BITS, TrainSpec

if TYPE_CHECKING:
    from hecopipe.training.updates.averaging import AveragingServer

_MAX_PAUSE_S = 30.0


class AveragingRounds:
    """A round asks every worker for its change, and merges those that come in time.

    Merging all at once keeps a worker from being pulled back to where the others were earlier.
    """

    def __init__(
        self, pool: LocalPool, server: AveragingServer, spec: TrainSpec, compute: ComputeThread
    ) -> None:
        self._pool, self._server, self._spec, self._compute = pool, server, spec, compute
        self._bits = spec.target_bits(backward=True)
        self.merges = 0
        self.lock = asyncio.Lock()  # held while the weights and the ledger disagree
        self.most_steps = 0  # in one change, until someone takes it
        self._received: list[int] = []  # each change's bytes

    @property
    def base(self) -> Base:
        return Base(self._server.version, self.merges)

    async def run(self) -> NoReturn:
        pool = self._pool
        while True:
            await pool.changed.wait_for(
                lambda: any(r.is_asked or r.can_be_asked for r in pool.replicas)
            )
            started = time.monotonic()
            while not any(replica.answer() for replica in pool.replicas):
                if replica := next((r for r in pool.present if r.can_be_asked), None):
                    await replica.ask(self.base, self._bits)
                else:
                    await pool.changed.wait()
            await self._wait_for_the_rest(time.monotonic() - started)
            async with self.lock:
                await self._merge([each.take_answer() for each in pool.replicas if each.answer()])
            pool.changed.notify()
            if self._spec.has_pipelined_workers and self._spec.local_steps == "auto":
                await self._leave_the_channel(time.monotonic() - started)

    def take_codec_stats(self) -> list[CodecStats]:
        """Return what was encoded of weights and changes since the last call."""
        values, sizes = self._server.values, list[int]()
        for replica in self._pool.replicas:
            sizes, replica.sent_sizes = sizes + replica.sent_sizes, []
        changes, self._received = self._received, []
        coarseness = values * 4.0**-self._bits
        return [
            CodecStats(*flow, values * len(sent), sum(sent), 0.0, coarseness * len(sent))
            for flow, sent in ((WEIGHTS, sizes), (GRADIENTS, changes))
            if sent
        ]

    async def _wait_for_the_rest(self, first_s: float) -> None:
        """Wait about as long again as the first answer took. A later one joins the next round."""
        pool = self._pool
        step_s = max((replica.step_s for replica in pool.present), default=0.0)
        give_up_at = time.monotonic() + first_s + 2 * step_s
        while time.monotonic() < give_up_at:
            if all(replica.answer() for replica in pool.present if replica.is_asked):
                return
            await pool.changed.wait()

    async def _leave_the_channel(self, round_s: float) -> None:
        """Leave the stages' tensors half of the time, unless a worker would run out of steps."""
        pool = self._pool
        until = time.monotonic() + min(round_s, _MAX_PAUSE_S)
        while time.monotonic() < until and all(replica.queued > 1 for replica in pool.present):
            await pool.changed.wait()

    async def _merge(self, answers: list[Answer]) -> None:
        from hecopipe.training.updates.averaging import Change

        if not answers:  # their workers were lost meanwhile
            return
        # A change always begins one merge ago, since it is made while that merge is under way.
        changes = [
            Change(
                each.stages,
                sum(map(self._pool.rate_of, each.shares)),
                each.base.version if self.merges - each.base.merges > 1 else None,
            )
            for each in answers
        ]
        workers, bits = self._spec.workers or 1, min(self._bits, MAX_BITS)
        await self._compute.call(partial(self._server.merge, changes, workers, bits))
        self.merges += 1
        for answer in answers:
            self._pool.ledger.on_merged(answer.shares)
            self.most_steps = max(self.most_steps, len(answer.shares))
            self._received.append(sum(len(p) for _, part in answer.stages for p in part.pieces))
