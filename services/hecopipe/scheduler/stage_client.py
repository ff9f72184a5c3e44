"""The scheduler's calls to one node's Stage service."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.files import FileRef
from hecopipe.model_files import ModelRef
from hecopipe.plan import Capacity, PathSpeed, Plan
from hecopipe.rpc.address import Address
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.scheduler.node_client import NodeClient, files_named
from hecopipe.spec import TrainSpec
from hecopipe.status import SCHEDULER
from hecopipe.v1 import stage_pb2 as pb
from hecopipe.v1 import stage_pb2_grpc


class StageClient(NodeClient):
    _stub = stage_pb2_grpc.StageStub

    async def measure(self, config_json: str, spec: TrainSpec) -> Capacity:
        request = pb.MeasureRequest(config_json=config_json, spec=to_fields(spec))
        return from_message(Capacity, await self._call("Measure", request))

    async def measure_link(self, peer: StageClient | None, carrier: str) -> PathSpeed:
        """With no `peer`, here and in `send_parts`, it is to the scheduler."""
        name, address = (peer.name, str(peer.address)) if peer else (SCHEDULER, "")
        request = pb.MeasureLinkRequest(peer=name, address=address, carrier=carrier)
        return from_message(PathSpeed, await self._call("MeasureLink", request))

    async def find_parts(self, files: Sequence[FileRef]) -> list[FileRef]:
        response = await self._call("FindParts", pb.FindPartsRequest(files=to_fields(files)))
        return [from_message(FileRef, file) for file in response.files]

    async def read_manifests(self, job_id: str) -> list[Manifest]:
        response = await self._call("ReadManifests", pb.ReadManifestsRequest(job_id=job_id))
        return list(map(Manifest.unpacked, response.manifests))

    async def open(
        self,
        epoch: int,
        model: ModelRef,
        spec: TrainSpec,
        plan: Plan,
        addresses: Mapping[str, Address],
        parts: Sequence[FileRef],
        *,
        layers: Sequence[FileRef] = (),
        serves: bool = False,
        adapter: FileRef | None = None,
    ) -> tuple[list[FileRef], str]:
        """What it lacks, and a file of its own copy that differs."""
        request = pb.OpenRequest(
            epoch=epoch,
            model=to_fields(model),
            spec=to_fields(spec),
            plan=to_fields(plan),
            addresses={name: str(address) for name, address in addresses.items()},
            parts=to_fields(parts),
            layers=to_fields(layers),
            serves=serves,
            adapter=to_fields(adapter),
        )
        response = await self._call("Open", request)
        return files_named((*model.files, *layers), response.missing), response.different[:300]

    async def send_parts(
        self, epoch: int, peer: StageClient | None, files: Sequence[FileRef], rate_mbit: float = 0.0
    ) -> None:
        name = peer.name if peer else SCHEDULER
        request = pb.SendPartsRequest(
            epoch=epoch, peer=name, files=to_fields(files), rate_mbit=rate_mbit
        )
        await self._call("SendParts", request)

    async def load(self, epoch: int) -> tuple[int, str, int]:
        response = await self._call("Load", pb.LoadRequest(epoch=epoch))
        return response.weight_bytes, response.compute, response.state_bytes

    async def export(self, epoch: int) -> FileRef:
        response = await self._call("Export", pb.ExportRequest(epoch=epoch))
        return from_message(FileRef, response.file)

    async def close(self, epoch: int) -> None:
        await self._call("Close", pb.CloseRequest(epoch=epoch))
