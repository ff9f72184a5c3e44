"""The hecopipe.v1.Serving gRPC service, which converts between protobuf and Python types."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.pipeline.decoding import MAX_REQUESTS, SEQUENCE_LIFE_S
from hecopipe.rpc.arrays import ArrayParts, array_parts
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.quota import Quota
from hecopipe.rpc.server import Server
from hecopipe.scheduler.serving.host import ModelHost
from hecopipe.schema.plan import Segment
from hecopipe.schema.serve_spec import GenerateSpec, ServeSpec
from hecopipe.storage.model_files import AdapterRef, ModelRef
from hecopipe.v1 import serving_pb2 as pb
from hecopipe.v1 import serving_pb2_grpc

_POLL_S = 0.05
_MAX_STAGE_CALLS = 8


class ServingService:
    NAME = "hecopipe.v1.Serving"

    def __init__(self, host: ModelHost, server: Server) -> None:
        self._host = host
        self._requests = Quota(MAX_REQUESTS, "requests to a model")
        self._stage_calls = Quota(_MAX_STAGE_CALLS, "calls to stages")
        serving_pb2_grpc.add_ServingServicer_to_server(self, server.grpc)

    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> None:
        async with answering(context), self._requests.taken():
            if not request.model.name:
                raise InputError("a model needs a name")
            model = from_message(ModelRef, request.model)
            spec = from_message(ServeSpec, request.spec)
            tuning = (
                from_message(AdapterRef, request.tuning) if request.HasField("tuning") else None
            )
            engine, reported = await self._host.admit(model, tuning, spec), ""
            with engine.used():
                while not ((deployment := engine.deployment) and deployment.is_ready.is_set()):
                    engine.ended.check()
                    if engine.progress != reported:
                        reported = engine.progress
                        await context.write(pb.LoadModelResponse(progress=reported))
                    await asyncio.sleep(_POLL_S)
                engine.pin()
            plan = to_fields(deployment.plan)
            await context.write(pb.LoadModelResponse(model_id=engine.id, plan=plan))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async def emit(token: int, new: str) -> None:
            response = pb.GenerateResponse(token=token, text=new, finish=text.finish)
            response.notes.extend(text.notes)
            text.notes = ()
            try:
                await asyncio.wait_for(context.write(response), SEQUENCE_LIFE_S)
            except asyncio.TimeoutError:
                raise HecopipeError("the request has expired: its tokens were not read") from None

        async with answering(context), self._requests.taken():
            engine = self._host.get(request.model_id)
            spec = from_message(GenerateSpec, request.spec)
            with engine.used():
                assert engine.deployment is not None
                served = engine.deployment.served
                text = await self._host.compute.call(
                    lambda: served.text_processor.begin(spec, served.cache_tokens)
                )
                await engine.generate(text, emit)

    async def CallStage(
        self, requests: AsyncIterator[pb.CallStageRequest], context: Context
    ) -> None:
        async with answering(context), self._stage_calls.taken():
            first, inputs, gradient = None, ArrayParts(), ArrayParts()
            async for request in requests:
                first = first or request
                for name, parts in (("inputs", inputs), ("gradient", gradient)):
                    if request.HasField(name):  # type: ignore[arg-type]
                        parts.add(getattr(request, name))
            if first is None or (whole := inputs.joined()) is None:
                raise InputError("a call to a stage needs inputs")
            engine = self._host.get(first.model_id)
            layers = from_message(Segment, first.layers) if first.HasField("layers") else None
            with engine.used():
                result = await engine.call(first.stage, layers, whole, gradient.joined())
            for part in array_parts(result):
                await context.write(pb.CallStageResponse(result=part))

    async def UnloadModel(
        self, request: pb.UnloadModelRequest, context: Context
    ) -> pb.UnloadModelResponse:
        await self._host.unload(request.model_id)
        return pb.UnloadModelResponse()
