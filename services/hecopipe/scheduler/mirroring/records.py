"""Every node gets each job's record. A node that registers is first asked for those it has."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn, Protocol

from hecopipe.core.errors import HecopipeError, RetryableError, describe
from hecopipe.link.endpoint import Endpoint
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.mirroring.client import MirrorClient
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.record import FORMAT_VERSION, Chunk, Head
from hecopipe.storage.stored import pack, unpack
from hecopipe.v1.mirror_pb2 import JobRecord

log = logging.getLogger(__name__)

_POLL_S, _RETRY_S, _BACKOFF_S = 0.25, 1.0, 30.0
_NOTES_AFTER_S = 30.0  # new notes alone are not worth a slow link's time sooner


class Jobs(Protocol):
    """The scheduler's jobs, as far as mirroring needs them."""

    @property
    def deleted_ids(self) -> Collection[str]: ...

    def all(self) -> list[Job]: ...

    def is_of_this_cluster(self, cluster: str) -> bool: ...

    def is_behind(self, head: Head) -> bool: ...

    async def adopt(self, head: Head, chunks: list[Chunk], node: str) -> None: ...

    async def adopt_deletion(self, job_id: str, cluster: str) -> None: ...


@dataclass
class _Cursor:
    """How much of one job a node has."""

    submissions: int = 0
    chunks: int = 0
    steps: int = 0
    notes: int = 0
    summary: object = None
    sent_at: float = 0.0


class RecordMirror:
    def __init__(self, jobs: Jobs, registry: Registry, endpoint: Endpoint) -> None:
        self._jobs, self._registry, self._endpoint = jobs, registry, endpoint
        self._tasks: dict[Member, asyncio.Task[None]] = {}

    async def run(self) -> NoReturn:
        try:
            while True:
                present = self._registry.present()
                for member in (each for each in present if each not in self._tasks):
                    self._tasks[member] = asyncio.create_task(self._serve(member))
                for member in [each for each in self._tasks if not self._registry.has(each)]:
                    self._tasks.pop(member).cancel()
                await asyncio.sleep(_POLL_S)
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _serve(self, member: Member) -> None:
        cursors: dict[str, _Cursor] | None = None
        warned = ""
        while True:
            try:
                async with MirrorClient(member, self._endpoint, self._registry.id) as node:
                    while member.state != "silent":
                        cursors = await self._take(node) if cursors is None else cursors
                        await self._give(node, cursors)
                        await asyncio.sleep(_POLL_S)
            except RetryableError as error:
                if not error.node:  # the node has answered, and so has lost what it had
                    cursors = None
            except Exception as error:
                if warned != (warned := describe(error)):
                    is_bug = not isinstance(error, HecopipeError | OSError)
                    log.warning("cannot mirror the jobs: %s", warned, exc_info=is_bug)
                await asyncio.sleep(_BACKOFF_S)
            await asyncio.sleep(_RETRY_S)

    async def _take(self, node: MirrorClient) -> dict[str, _Cursor]:
        """Adopt what the node knows better, and return a cursor for each job that it has."""
        jobs, cursors = self._jobs, {}
        for record in await node.read_records():
            # A paired node shows only the records of its cluster.
            if not (self._registry.own_node or jobs.is_of_this_cluster(record.cluster)):
                if record.head:
                    log.info("node %s has job %s of another cluster", node.name, record.job_id)
                continue
            if not record.head:
                await jobs.adopt_deletion(record.job_id, record.cluster)
                continue
            head, cursors[record.job_id] = unpack(Head, record.head), _Cursor()
            if head.format_version > FORMAT_VERSION:
                raise HecopipeError(f"node {node.name} has jobs of a newer HeCoPipe: upgrade")
            if jobs.is_behind(head):
                chunks = [unpack(Chunk, each) for each in await node.read_log(record.job_id)]
                await jobs.adopt(head, chunks, node.name)
            elif head.status.state.is_final:  # or each restart would send every job again
                cursors[record.job_id].summary = _summary(head)
        return cursors

    async def _give(self, node: MirrorClient, cursors: dict[str, _Cursor]) -> None:
        for job_id in [each for each in cursors if each in self._jobs.deleted_ids]:
            await node.delete_record(job_id)
            del cursors[job_id]
        for job in self._jobs.all():
            cursor = cursors.setdefault(job.status.id, _Cursor())
            has_changed = cursor.summary != _summary(head := job.head())
            if not (cursor.chunks or has_changed):
                self._on_recorded(node, job, head)
            has_notes = cursor.chunks and cursor.notes != len(job.notes)
            is_time = has_notes and time.monotonic() > cursor.sent_at + _NOTES_AFTER_S
            if is_time or has_changed:
                if cursor.submissions != job.totals.submissions:  # its log was rewound
                    cursor = cursors[job.status.id] = _Cursor(job.totals.submissions)
                await self._send(node, job, cursor)

    async def _send(self, node: MirrorClient, job: Job, cursor: _Cursor) -> None:
        head = job.head()
        summary, steps = _summary(head), head.totals.steps
        record = JobRecord(job_id=head.status.id, cluster=head.totals.cluster, head=pack(head))
        while True:
            chunk = await job.read_log(cursor.steps, steps, cursor.notes)
            await node.write_record(record, head.request.files, cursor.chunks, pack(chunk))
            cursor.chunks, cursor.notes = cursor.chunks + 1, cursor.notes + len(chunk.notes)
            cursor.steps = chunk.steps[-1].step if chunk.steps else steps
            if cursor.steps >= steps:
                break
        cursor.summary, cursor.sent_at = summary, time.monotonic()
        self._on_recorded(node, job, head)

    def _on_recorded(self, node: MirrorClient, job: Job, head: Head) -> None:
        if node.name != self._registry.own_node:
            job.recorded_step = max((each.step for each in head.manifests), default=0)


def _summary(head: Head) -> object:
    """Return what makes a record worth sending again when it changes."""
    totals, state = head.totals, head.status.state
    return (
        (totals.submissions, totals.crashes, state.is_final and state, head.request.model.revision),
        (totals.steps_run > 0, len(totals.evaluations), totals.best_step, tuple(totals.devices)),
        (tuple(totals.mirrored), tuple(totals.keepers), tuple(head.status.nodes)),
        tuple(each.name for each in head.manifests),
    )
