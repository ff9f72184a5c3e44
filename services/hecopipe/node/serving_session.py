"""A node's session as a pipeline stage for inference."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from hecopipe.node.session import Assignment, NodeResources, Session
from hecopipe.pipeline.decoding import CACHE_LIFE_S, Adapter, Answer, Decode, Question
from hecopipe.rpc.envelope import Body
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER

if TYPE_CHECKING:
    from hecopipe.inference.stage import ServingStage  # noqa: F401 (a type argument)

log = logging.getLogger(__name__)


class ServingSession(Session["ServingStage"]):
    def __init__(self, assignment: Assignment, node: NodeResources, plan: Plan) -> None:
        super().__init__(assignment, node)
        index = plan.nodes.index(self._name)
        self._segment, self._next = plan.segments[index], [*plan.nodes, SCHEDULER][index + 1]
        self._arrived: deque[Question] = deque()

    def advance(self) -> bool:
        # The watchdog stays unarmed: one request's time says little about another's.
        if (stage := self._runner) is None:
            return False
        while self._arrived:
            stage.accept(self._arrived.popleft())
        if results := self._guarded(stage.advance):
            self._loop.call_soon_threadsafe(self._send, results)
        return bool(results)

    async def _load(self) -> str:
        folder = await self._model_folder()

        def load() -> None:
            self._runner = self._hardware.load_serving(folder, self._segment, self._spec)
            self.weight_bytes = self._runner.weight_bytes

        for peer in (SCHEDULER, self._next):
            self.exchange.connect(peer)
        await self._run_long(load)
        self._tasks["expiry"] = asyncio.create_task(self._expire())
        log.info("serving %s of %s", self._segment, self._model.name)
        return "fp32"

    async def _add_adapter(self, adapter: Adapter) -> None:
        try:
            path = await self.exchange.files.wait(adapter.file)
            await self._run_long(lambda: self._loaded().add_adapter(adapter.number, path))
            self._send([Answer(adapter.sequence)])
        except Exception as error:
            self._send([Answer.of_error(adapter.sequence, error)])

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(CACHE_LIFE_S / 10)
            self._node.compute.post(lambda: self._runner.expire() if self._runner else None)

    def _send(self, results: Sequence[Decode | Answer]) -> None:
        for result in () if self._ended else results:
            self.exchange.send(self._next if isinstance(result, Decode) else SCHEDULER, result)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        release()  # the scheduler bounds what is under way
        if isinstance(body, Adapter):
            self._tasks[f"adapter {body.sequence}"] = asyncio.create_task(self._add_adapter(body))
        elif isinstance(body, Question):
            self._arrived.append(body)
            self._wake_compute()
