"""The gRPC handlers of hecopipe.v1.Mirror, which every node serves; see mirror.proto."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from hecopipe.core.errors import LimitError
from hecopipe.node.host import SessionHost
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, NotFoundError, answering
from hecopipe.rpc.server import Server
from hecopipe.storage.files import PIECE_BYTES, FileRef, FileStore, arrived_bytes
from hecopipe.v1 import mirror_pb2 as pb
from hecopipe.v1 import mirror_pb2_grpc

# A copy must leave room for the node's own layers and checkpoints.
_MAX_DISK_SHARE = 0.5


class MirrorService:
    NAME = "hecopipe.v1.Mirror"

    def __init__(self, host: SessionHost, server: Server) -> None:
        self._host, self._records = host, host.records
        mirror_pb2_grpc.add_MirrorServicer_to_server(self, server.grpc)

    async def ReadRecords(
        self, request: pb.ReadRecordsRequest, context: Context
    ) -> pb.ReadRecordsResponse:
        async with self._answering(request.scheduler, context):
            rows = await asyncio.to_thread(self._records.read)
            records = (pb.JobRecord(job_id=job, cluster=tag, head=head) for job, tag, head in rows)
            return pb.ReadRecordsResponse(records=records)

    async def ReadLog(self, request: pb.ReadLogRequest, context: Context) -> pb.ReadLogResponse:
        async with self._answering(request.scheduler, context):
            place = request.job_id, request.chunk_number
            return pb.ReadLogResponse(
                chunks=await asyncio.to_thread(self._records.read_log, *place)
            )

    async def WriteRecord(
        self, request: pb.WriteRecordRequest, context: Context
    ) -> pb.WriteRecordResponse:
        async with self._answering(request.scheduler, context):
            record = request.record.job_id, request.record.cluster, request.record.head
            inputs = [from_message(FileRef, each) for each in request.inputs]
            chunk = request.chunk_number, request.chunk
            await asyncio.to_thread(self._records.write, *record, inputs, *chunk)
            return pb.WriteRecordResponse()

    async def DeleteRecord(
        self, request: pb.DeleteRecordRequest, context: Context
    ) -> pb.DeleteRecordResponse:
        async with self._answering(request.scheduler, context):
            await asyncio.to_thread(self._records.delete, request.job_id)
            return pb.DeleteRecordResponse()

    async def FindCopies(
        self, request: pb.FindCopiesRequest, context: Context
    ) -> pb.FindCopiesResponse:
        def find() -> pb.FindCopiesResponse:
            files = [from_message(FileRef, each) for each in request.files]
            store = self._store(request.of_checkpoint)
            if request.of_checkpoint:
                held = self._host.checkpoint_store.intact(files)
            else:
                held = list(filter(store.find, files))
            received = [arrived_bytes(file, store.path(file)) for file in files]
            return pb.FindCopiesResponse(files=to_fields(held), received=received)

        async with self._answering(request.scheduler, context):
            return await asyncio.to_thread(find)

    async def WriteCopy(
        self, request: pb.WriteCopyRequest, context: Context
    ) -> pb.WriteCopyResponse:
        def write() -> None:
            file = from_message(FileRef, request.file)
            free = shutil.disk_usage(self._host.settings.state).free
            if not request.offset and file.size > _MAX_DISK_SHARE * free:
                raise LimitError(f"{file.name} would take over half of its free disk")
            with closing(self._store(request.of_checkpoint).resume(file, request.offset)) as copy:
                copy.write(request.offset, request.data)
                if copy.received == file.size:
                    copy.finish()

        async with self._answering(request.scheduler, context):
            await asyncio.to_thread(write)
            return pb.WriteCopyResponse()

    async def ReadCopy(self, request: pb.ReadCopyRequest, context: Context) -> pb.ReadCopyResponse:
        def read() -> bytes:
            file = from_message(FileRef, request.file)
            if (path := self._store(request.of_checkpoint).find(file)) is None:
                raise NotFoundError(f"it has no {file.name}")
            with path.open("rb") as source:
                source.seek(min(request.offset, file.size))
                return source.read(min(request.size, PIECE_BYTES))

        async with self._answering(request.scheduler, context):
            return pb.ReadCopyResponse(data=await asyncio.to_thread(read))

    @asynccontextmanager
    async def _answering(self, scheduler: int, context: Context) -> AsyncIterator[None]:
        async with answering(context):
            await self._host.fence.check(scheduler)
            yield

    def _store(self, of_checkpoint: bool) -> FileStore:
        return self._host.checkpoint_store if of_checkpoint else self._host.store
