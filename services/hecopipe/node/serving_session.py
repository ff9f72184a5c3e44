"""A node's session as a stage that generates."""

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
    from hecopipe.inference.stage import ServingStage

log = logging.getLogger(__name__)


class ServingSession(Session):
    state_bytes = 0

    def __init__(
        self, assignment: Assignment, node: NodeResources, plan: Plan, adapter: FileRef | None
    ) -> None:
        super().__init__(assignment, node)
        self._adapter = adapter
        place = plan.nodes.index(self._name)
        self._segment, self._next = plan.segments[place], [*plan.nodes, SCHEDULER][place + 1]
        self._stage: ServingStage | None = None  # the compute thread's
        self._questions: deque[tuple[Question, Callable[[], None]]] = deque()

    @property
    def has_trained(self) -> bool:
        """Requests differ too much for one's time to say what another may take."""
        return False

    async def load(self) -> str:
        return await self._once(self._load)

    def advance(self) -> bool:
        if (stage := self._stage) is None or not self._questions:
            return False
        question, release = self._questions.popleft()
        if reply := self._guarded(lambda: stage.answer(question)):
            self._loop.call_soon_threadsafe(self._send, reply)
        release()
        return True

    async def _load(self) -> str:
        folder = await self._model_folder()
        adapter = await self.exchange.files.wait(self._adapter) if self._adapter else None

        def load() -> None:
            self._stage = self._hardware.load_serving(folder, self._segment, self._spec, adapter)
            self.weight_bytes = self._stage.weight_bytes

        for peer in (SCHEDULER, self._next):
            self.exchange.connect(peer)
        await self._run_long(load)
        self._tasks["expiry"] = asyncio.create_task(self._expire())
        log.info("serving %s of %s", self._segment, self._model.name)
        return "fp32"

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(SEQUENCE_LIFE_S / 2)
            self._compute.post(lambda: self._stage.expire() if self._stage else None)

    def _send(self, reply: Decode | Answer) -> None:
        if not self._ended:
            self.exchange.send(self._next if isinstance(reply, Decode) else SCHEDULER, reply)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        if isinstance(body, Question):
            self._questions.append((body, release))
            self._wake_compute()
        else:
            release()

    def _drop_model(self) -> None:
        self._stage = None
