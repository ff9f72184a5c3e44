"""A node's resources, and the one session that is using them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import RetryableError
from hecopipe.core.threads import ComputeThread
from hecopipe.link.endpoint import Endpoint
from hecopipe.node.fence import Fence
from hecopipe.node.records import RecordStore
from hecopipe.node.session import Assignment, Session
from hecopipe.node.watchdog import ComputeWatchdog
from hecopipe.rpc.address import Address, Trust
from hecopipe.schema.status import PLAN_COUNT_BITS, SCHEDULER
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware

S = TypeVar("S", bound=Session[Any])


@dataclass(frozen=True)
class NodeSettings:
    scheduler: Address
    listen: Address
    state: Path
    name: str | None = None
    advertise: Address | None = None
    role: str = ""
    device: str = "auto"
    gpu: int = 0
    threads: int | None = None
    model_dirs: tuple[Path, ...] = ()
    trust: Trust = Trust()  # noqa: RUF009 (it is frozen)
    routes: Mapping[str, Address] | None = None
    health_listen: Address | None = None
    budget_bytes: int = 0


class SessionHost:
    """Holds the state that a node's gRPC services share. Joining a plan ends any other session."""

    def __init__(self, settings: NodeSettings, endpoint: Endpoint) -> None:
        self.settings, self.endpoint = settings, endpoint
        self.store = FileStore(settings.state / "files", settings.model_dirs)
        self.checkpoint_store, self.watchdog = CheckpointStore(settings.state), ComputeWatchdog()
        self.fence = Fence(settings.state, str(settings.scheduler))
        self.records = RecordStore(settings.state, settings.trust.scope)
        self._newest_plan_id = self.progress = 0
        self._hardware: Hardware | None = None
        self.current: Session[Any] | None = None
        self.compute, self.coding = ComputeThread(self._advance), ComputeThread()

    @property
    def hardware(self) -> Hardware:
        if self._hardware is None:
            raise RetryableError("the node is still starting: try again in a few seconds")
        return self._hardware

    def address_of(self, peer: str, text: str) -> Address:
        scheduler = self.settings.scheduler
        if peer == SCHEDULER:
            return scheduler
        address = self.settings.trust.parse(text)
        # A node that the scheduler reaches by loopback is on the scheduler's device.
        is_beside = address.is_loopback and not (
            scheduler.is_loopback or self.settings.listen.is_loopback
        )
        return replace(address, host=scheduler.host) if is_beside else address

    async def join(self, assignment: Assignment, begin: Callable[[], Session[Any]]) -> Session[Any]:
        plan_id = assignment.plan_id
        await self.fence.check(scheduler := plan_id >> PLAN_COUNT_BITS)
        newest = self._newest_plan_id
        if scheduler == newest >> PLAN_COUNT_BITS and plan_id < newest:
            raise RetryableError(f"plan {plan_id} is over: this node has joined a later one")
        if self.current is None or self.current.plan_id != plan_id:
            self.leave()
            self._newest_plan_id = plan_id
            self.watchdog.set_job((assignment.model, assignment.spec))
            self.current = begin()
        return self.current

    def session(self, plan_id: int, kind: type[S]) -> S:
        if not isinstance(self.current, kind) or self.current.plan_id != plan_id:
            raise RetryableError(f"plan {plan_id} is not open on this node")
        return self.current

    def leave(self, plan_id: int | None = None) -> None:
        if self.current is not None and plan_id in (None, self.current.plan_id):
            self.current.close()
            self.current = None

    def start_hardware(self) -> None:
        from hecopipe.node.hardware import Hardware

        settings = self.settings
        self._hardware = Hardware(
            settings.device, settings.gpu, settings.threads, settings.budget_bytes
        )
        self.coding.post(self._hardware.adopt_codec_thread)

    def _advance(self) -> bool:
        session = self.current
        worked = session is not None and session.advance()
        self.progress += worked
        return worked
