"""A node's session as a pipeline stage for inference."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from hecopipe.node.session import Assignment, NodeResources, Session
from hecopipe.pipeline.decoding import SEQUENCE_LIFE_S, Answer, Decode, Question
from hecopipe.rpc.envelope import Body
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef

if TYPE_CHECKING:
    from hecopipe.inference.stage import ServingStage  # noqa: F401 (a type argument)

log = logging.getLogger(__name__)


class ServingSession(Session["ServingStage"]):
    def __init__(
        self, assignment: Assignment, node: NodeResources, plan: Plan, adapter: FileRef | None
    ) -> None:
        super().__init__(assignment, node)
        self._adapter = adapter
        index = plan.nodes.index(self._name)
        self._segment, self._next = plan.segments[index], [*plan.nodes, SCHEDULER][index + 1]
        self._requests: deque[tuple[Question, Callable[[], None]]] = deque()

    def advance(self) -> bool:
        # The watchdog stays unarmed: one request's time says little about another's.
        if (stage := self._runner) is None or not self._requests:
            return False
        request, release = self._requests.popleft()
        if result := self._guarded(lambda: stage.answer(request)):
            self._loop.call_soon_threadsafe(self._send, result)
        release()
        return True

    async def _load(self) -> str:
        folder = await self._model_folder()
        adapter = await self.exchange.files.wait(self._adapter) if self._adapter else None

        def load() -> None:
            self._runner = self._hardware.load_serving(folder, self._segment, self._spec, adapter)
            self.weight_bytes = self._runner.weight_bytes

        for peer in (SCHEDULER, self._next):
            self.exchange.connect(peer)
        await self._run_long(load)
        self._tasks["expiry"] = asyncio.create_task(self._expire())
        log.info("serving %s of %s", self._segment, self._model.name)
        return "fp32"

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(SEQUENCE_LIFE_S / 2)
            self._node.compute.post(lambda: self._runner.expire() if self._runner else None)

    def _send(self, result: Decode | Answer) -> None:
        if not self._ended:
            self.exchange.send(self._next if isinstance(result, Decode) else SCHEDULER, result)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        if isinstance(body, Question):
            self._requests.append((body, release))
            self._wake_compute()
        else:
            release()
