"""The scheduler's calls to one node's Stage service."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.rpc.address import Address
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.scheduler.cluster.node_client import NodeClient, files_named
from hecopipe.schema.plan import Capacity, PathSpeed, Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef
from hecopipe.v1 import stage_pb2 as pb
from hecopipe.v1 import stage_pb2_grpc


@dataclass(frozen=True)
class LoadedStage:
    weight_bytes: int
    compute: str
    state_bytes: int
    checksum: int


class StageClient(NodeClient):
    _stub = stage_pb2_grpc.StageStub

    async def measure(self, config_json: str, spec: TrainSpec) -> Capacity:
        request = pb.MeasureRequest(config_json=config_json, spec=to_fields(spec))
        return from_message(Capacity, await self._call("Measure", request))

    async def measure_link(self, peer: StageClient | None, carrier: str) -> PathSpeed:
        """Measure the link from this node to `peer`, or to the scheduler if that is None."""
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
        plan_id: int,
        model: ModelRef,
        spec: TrainSpec,
        plan: Plan,
        addresses: Mapping[str, Address],
        parts: Sequence[FileRef],
        *,
        layers: Sequence[FileRef] = (),
        serves: bool = False,
    ) -> tuple[list[FileRef], str]:
        """Open a plan. Return the files that the node lacks, and the name of one that differs."""
        request = pb.OpenRequest(
            epoch=plan_id,
            model=to_fields(model),
            spec=to_fields(spec),
            plan=to_fields(plan),
            addresses={name: str(address) for name, address in addresses.items()},
            parts=to_fields(parts),
            layers=to_fields(layers),
            serves=serves,
        )
        response = await self._call("Open", request)
        return files_named((*model.files, *layers), response.missing), response.different[:300]

    async def send_parts(
        self,
        plan_id: int,
        peer: StageClient | None,
        files: Sequence[FileRef],
        rate_mbit: float = 0.0,
    ) -> None:
        """Make this node send checkpoint parts to `peer`, or to the scheduler if that is None."""
        name = peer.name if peer else SCHEDULER
        request = pb.SendPartsRequest(
            epoch=plan_id, peer=name, files=to_fields(files), rate_mbit=rate_mbit
        )
        await self._call("SendParts", request)

    async def load(self, plan_id: int) -> LoadedStage:
        return from_message(LoadedStage, await self._call("Load", pb.LoadRequest(epoch=plan_id)))

    async def export(self, plan_id: int) -> FileRef:
        response = await self._call("Export", pb.ExportRequest(epoch=plan_id))
        return from_message(FileRef, response.file)

    async def close(self, plan_id: int) -> None:
        await self._call("Close", pb.CloseRequest(epoch=plan_id))
