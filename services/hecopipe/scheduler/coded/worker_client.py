"""The scheduler's calls to one node's Worker service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hecopipe.files import FileRef
from hecopipe.gradcode.messages import Lesson, Shard
from hecopipe.model_files import ModelRef
from hecopipe.rpc.convert import to_fields
from hecopipe.scheduler.node_client import NodeClient, files_named
from hecopipe.spec import TrainSpec
from hecopipe.v1 import worker_pb2 as pb
from hecopipe.v1 import worker_pb2_grpc


class Loaded(NamedTuple):
    weight_bytes: int
    compute: str
    checksum: int


class WorkerClient(NodeClient):
    _stub = worker_pb2_grpc.WorkerStub

    async def open(
        self, epoch: int, model: ModelRef, spec: TrainSpec, lesson: Lesson
    ) -> list[FileRef]:
        request = pb.WorkerOpenRequest(
            epoch=epoch, model=to_fields(model), spec=to_fields(spec), lesson=to_fields(lesson)
        )
        return files_named(model.files, (await self._call("Open", request)).missing)

    async def load(self, epoch: int) -> Loaded:
        response = await self._call("Load", pb.WorkerLoadRequest(epoch=epoch))
        return Loaded(response.weight_bytes, response.compute, response.checksum)

    async def hold(self, epoch: int, shards: Sequence[Shard]) -> None:
        await self._call("Hold", pb.WorkerHoldRequest(epoch=epoch, shards=to_fields(shards)))

    async def close(self, epoch: int) -> None:
        await self._call("Close", pb.WorkerCloseRequest(epoch=epoch))
