"""The scheduler's calls to one node's Mirror service."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path
from typing import Any

import grpc

from hecopipe.core.errors import PeerError, RetryableError
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.tcp import tune_connections
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.convert import to_fields
from hecopipe.rpc.errors import error_from_status
from hecopipe.rpc.retry import is_unanswered
from hecopipe.scheduler.cluster.node_client import files_named
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.storage.files import PIECE_BYTES, FileRef, ResumableFile
from hecopipe.v1 import mirror_pb2 as pb
from hecopipe.v1 import mirror_pb2_grpc

_TIMEOUT_S = 30.0
_SLOWEST_BYTES_PER_S = 5e6  # at which a node reads a file to verify it
# A piece takes about this long, so that a link that fades is never held for long.
_PIECE_S, _MIN_PIECE_BYTES = 0.3, 16 << 10


class MirrorClient(AbstractAsyncContextManager["MirrorClient"]):
    """No call is repeated: one that breaks raises `RetryableError`."""

    def __init__(self, member: Member, endpoint: Endpoint, scheduler_id: int) -> None:
        self.name, self._scheduler_id = member.name, scheduler_id
        self._route = endpoint.route(member.name, member.address)
        self._channel = open_channel(self._route)
        self._stub = mirror_pb2_grpc.MirrorStub(self._channel)

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def read_records(self) -> Sequence[pb.JobRecord]:
        return list((await self._call("ReadRecords", pb.ReadRecordsRequest())).records)

    async def read_log(self, job_id: str) -> list[bytes]:
        chunks: list[bytes] = []
        while True:
            request = pb.ReadLogRequest(job_id=job_id, chunk_number=len(chunks))
            if not (more := (await self._call("ReadLog", request)).chunks):
                return chunks
            chunks += more

    async def write_record(
        self, record: pb.JobRecord, inputs: Sequence[FileRef], number: int, chunk: bytes
    ) -> None:
        request = pb.WriteRecordRequest(
            record=record, inputs=to_fields(inputs), chunk_number=number, chunk=chunk
        )
        await self._call("WriteRecord", request)

    async def delete_record(self, job_id: str) -> None:
        await self._call("DeleteRecord", pb.DeleteRecordRequest(job_id=job_id))

    async def find(self, files: Sequence[FileRef], *, of_checkpoint: bool) -> list[FileRef]:
        return files_named(files, (await self._find(files, of_checkpoint)).files)

    async def send(
        self, file: FileRef, path: Path, time_share: float, *, of_checkpoint: bool
    ) -> float:
        """Send a file, using that share of the link's time. Return the seconds that it was used."""
        offset = (await self._find([file], of_checkpoint)).received[0]
        tune_connections(self._route.port)
        size, busy_s = _MIN_PIECE_BYTES, 0.0
        compression = None if file.name.endswith(".safetensors") else grpc.Compression.Gzip
        with path.open("rb") as source:
            source.seek(offset)
            while True:
                data, started = await asyncio.to_thread(source.read, size), time.monotonic()
                request = pb.WriteCopyRequest(
                    file=to_fields(file), of_checkpoint=of_checkpoint, offset=offset, data=data
                )
                await self._call("WriteCopy", request, file.size, compression)
                busy_s += (took_s := time.monotonic() - started)
                if (offset := offset + len(data)) >= file.size:
                    return busy_s
                if not data:
                    raise PeerError(f"{path} is shorter than it was")
                size = _next_size(size, took_s)
                await asyncio.sleep(min(took_s, 3 * _PIECE_S) * (1 / time_share - 1))

    async def fetch(self, file: FileRef, path: Path, *, of_checkpoint: bool) -> None:
        """Fetch a file to `path`, going on from what an earlier try has left beside it."""
        size = _MIN_PIECE_BYTES
        with closing(ResumableFile(file, path)) as copy:
            while copy.received < file.size:
                request = pb.ReadCopyRequest(
                    file=to_fields(file),
                    of_checkpoint=of_checkpoint,
                    offset=copy.received,
                    size=size,
                )
                started = time.monotonic()
                if not (data := (await self._call("ReadCopy", request, file.size)).data):
                    raise PeerError(f"node {self.name} has only a part of {file.name}")
                size = _next_size(size, time.monotonic() - started)
                await asyncio.to_thread(copy.write, copy.received, data)
            await asyncio.to_thread(copy.finish)

    async def _find(self, files: Sequence[FileRef], of_checkpoint: bool) -> Any:
        request = pb.FindCopiesRequest(files=to_fields(files), of_checkpoint=of_checkpoint)
        return await self._call("FindCopies", request, sum(file.size for file in files))

    async def _call(
        self,
        method: str,
        request: Any,
        verified_bytes: int = 0,
        compression: grpc.Compression | None = None,
    ) -> Any:
        request.scheduler = self._scheduler_id
        timeout_s = _TIMEOUT_S + verified_bytes / _SLOWEST_BYTES_PER_S
        try:
            return await getattr(self._stub, method)(
                request, timeout=timeout_s, compression=compression
            )
        except grpc.RpcError as error:
            if is_unanswered(error):
                raise RetryableError(f"node {self.name} does not answer", self.name) from None
            raise error_from_status(error, f"node {self.name}: ") from None


def _next_size(size: int, took_s: float) -> int:
    wanted = size * min(_PIECE_S / max(took_s, 1e-6), 2)
    return int(min(max(wanted, _MIN_PIECE_BYTES), PIECE_BYTES))
