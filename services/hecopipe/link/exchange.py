"""One plan's traffic at one service: typed messages and files, addressed by peer name."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import PeerError
from hecopipe.gradcode.messages import StageResult, StageTask, SyncTask, WorkRequest, WorkResult
from hecopipe.harq.outgoing import Priority
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.file_inbox import FileInbox
from hecopipe.link.link import Link
from hecopipe.pipeline.messages import TensorMessage, TiedGradient
from hecopipe.rpc.address import Address
from hecopipe.rpc.envelope import Body, encode_envelope
from hecopipe.schema.spec import CarrierName
from hecopipe.schema.status import LinkStats
from hecopipe.storage.files import PIECE_BYTES, FilePiece, FileRef, FileStore

log = logging.getLogger(__name__)

_PIECES_AHEAD = 8
# Paced pieces are small and few, so that a link that fades slows them down with everything else.
_PACED_PIECE_S, _MIN_PIECE_BYTES, _PACED_PIECES_AHEAD = 0.1, 16 << 10, 2


class Exchange:
    """Calls `on_message` with the sender, the message, and a callback that frees its buffer."""

    def __init__(
        self,
        endpoint: Endpoint,
        plan_id: int,
        addresses: Mapping[str, Address],
        carrier: CarrierName,
        store: FileStore,
        checkpoint_store: CheckpointStore | None,
        on_message: Callable[[str, Body, Callable[[], None]], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """Its links outlast any outage: the scheduler decides when one has failed."""
        self._endpoint, self._plan_id = endpoint, plan_id
        self._addresses, self._carrier = addresses, carrier
        self._on_message = on_message
        self._links: dict[str, Link] = {}
        self._checkpoint_store, self._on_error = checkpoint_store, on_error
        self.files = FileInbox(store, on_error)
        self.parts = FileInbox(checkpoint_store or store, self._on_part_error)
        endpoint.router.recipients[plan_id] = self

    def is_full(self, leave_out: str = "") -> bool:
        """Return whether a link has so much queued that the sender should pause. Thread-safe."""
        return any(link.is_full for peer, link in tuple(self._links.items()) if peer != leave_out)

    @property
    def wire_bytes(self) -> int:
        return self._endpoint.wire_bytes

    def connect(self, peer: str) -> Link:
        if peer not in self._links:
            self._links[peer] = self._endpoint.open(peer, self._addresses[peer], self._carrier)
            self._links[peer].gives_up = False
        return self._links[peer]

    def send(self, peer: str, body: Body) -> asyncio.Future[None]:
        """Send a message, and return a future for its delivery. A failure also calls `on_error`."""
        delivered = self.connect(peer).send(encode_envelope(self._plan_id, body), _priority(body))
        delivered.add_done_callback(self._check_delivery)
        return delivered

    async def send_file(self, peer: str, path: Path, file: FileRef) -> None:
        await self._send_pieces(peer, path, FilePiece(file, 0, b""), 0.0)

    async def send_parts(self, peer: str, files: Iterable[FileRef], rate_mbit: float = 0.0) -> None:
        """Send a checkpoint's files, paced to `rate_mbit` unless that is 0. A missing or damaged
        file raises no error: it just does not appear at the peer."""
        assert self._checkpoint_store is not None
        for file in files:
            blank = FilePiece(file, 0, b"", of_checkpoint=True)
            with suppress(FileNotFoundError):
                await self._send_pieces(peer, self._checkpoint_store.path(file), blank, rate_mbit)

    def receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        if sender not in self._addresses:
            release()
        elif isinstance(body, FilePiece):
            (self.parts if body.of_checkpoint else self.files).accept(body, release)
        else:
            self._on_message(sender, body, release)

    def on_bad_message(self, sender: str, error: PeerError) -> None:
        if sender in self._addresses:
            self._on_error(PeerError(f"{sender} sent {error}"))

    def stats(self) -> tuple[LinkStats, ...]:
        return tuple(link.stats() for link in self._links.values())

    def close(self) -> None:
        del self._endpoint.router.recipients[self._plan_id]
        for link in self._links.values():
            link.close()
        self.files.close()
        self.parts.close()

    async def _send_pieces(self, peer: str, path: Path, blank: FilePiece, rate_mbit: float) -> None:
        size = PIECE_BYTES
        if rate_mbit:
            size = int(min(max(rate_mbit * 125_000 * _PACED_PIECE_S, _MIN_PIECE_BYTES), size))
        sending: list[asyncio.Future[None]] = []
        with path.open("rb") as source:
            for offset in range(0, max(1, blank.file.size), size):
                data = await asyncio.to_thread(source.read, size)
                sending.append(self.send(peer, replace(blank, offset=offset, data=data)))
                if rate_mbit:
                    await asyncio.sleep(len(data) * 8e-6 / rate_mbit)
                if len(sending) >= (_PACED_PIECES_AHEAD if rate_mbit else _PIECES_AHEAD):
                    await sending.pop(0)
        await asyncio.gather(*sending)

    def _on_part_error(self, error: BaseException) -> None:
        if isinstance(error, PeerError):  # whoever needs the part finds it missing
            log.warning("%s", error)
        else:
            self._on_error(error)

    def _check_delivery(self, delivered: asyncio.Future[None]) -> None:
        if not delivered.cancelled() and (error := delivered.exception()):
            self._on_error(error)


def _priority(body: Body) -> Priority:
    if isinstance(body, TensorMessage):
        return Priority.GRADIENT if body.backward else Priority.ACTIVATION
    is_for_stage = isinstance(body, StageTask | SyncTask | StageResult)
    if is_for_stage or isinstance(body, TiedGradient | WorkRequest | WorkResult):
        return Priority.GRADIENT
    return Priority.BULK if isinstance(body, FilePiece) else Priority.CONTROL
