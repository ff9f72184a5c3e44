"""The scheduler's calls to one node's Worker service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hecopipe.gradcode.messages import DatasetInfo, Shard
from hecopipe.rpc.convert import to_fields
from hecopipe.scheduler.cluster.node_client import NodeClient, files_named
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef
from hecopipe.v1 import worker_pb2 as pb
from hecopipe.v1 import worker_pb2_grpc


class Loaded(NamedTuple):
    weight_bytes: int
    compute: str
    checksum: int


class WorkerClient(NodeClient):
    _stub = worker_pb2_grpc.WorkerStub

    async def open(
        self, plan_id: int, model: ModelRef, spec: TrainSpec, dataset: DatasetInfo
    ) -> list[FileRef]:
        request = pb.WorkerOpenRequest(
            epoch=plan_id, model=to_fields(model), spec=to_fields(spec), lesson=to_fields(dataset)
        )
        return files_named(model.files, (await self._call("Open", request)).missing)

    async def load(self, plan_id: int) -> Loaded:
        response = await self._call("Load", pb.WorkerLoadRequest(epoch=plan_id))
        return Loaded(response.weight_bytes, response.compute, response.checksum)

    async def hold(self, plan_id: int, shards: Sequence[Shard]) -> None:
        await self._call("Hold", pb.WorkerHoldRequest(epoch=plan_id, shards=to_fields(shards)))

    async def close(self, plan_id: int) -> None:
        await self._call("Close", pb.WorkerCloseRequest(epoch=plan_id))
