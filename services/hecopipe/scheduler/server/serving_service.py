"""The hecopipe.v1.Serving gRPC service, which converts between protobuf and Python types."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.pipeline.decoding import MAX_REQUESTS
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

_POLL_S, _UNREAD_S = 0.05, 120.0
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
                    if deployment:
                        deployment.is_reload |= request.is_reload
                    if engine.progress != reported:
                        reported = engine.progress
                        await context.write(pb.LoadModelResponse(progress=reported))
                    await asyncio.sleep(_POLL_S)
                model_id = await engine.load(tuning, self._host.compute)
                engine.pin()
                engine.stays |= request.stays
            plan = to_fields(deployment.plan)
            await context.write(pb.LoadModelResponse(model_id=model_id, plan=plan))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async def emit(token: int, new: str) -> None:
            response = pb.GenerateResponse(token=token, text=new, finish=text.finish)
            response.notes.extend(text.notes)
            response.prompt_tokens = text.sampling.prompt_tokens
            text.notes, response.cached_tokens = (), text.cached_tokens
            for name, arguments, _ in text.calls:
                response.calls.add(name=name, arguments=json.dumps(arguments, ensure_ascii=False))
            try:
                await asyncio.wait_for(context.write(response), _UNREAD_S)
            except asyncio.TimeoutError:
                raise HecopipeError("the request has expired: its tokens were not read") from None

        async with answering(context), self._requests.taken():
            engine = self._host.get(request.model_id)
            spec = from_message(GenerateSpec, request.spec)
            with engine.used():
                assert engine.deployment is not None
                variant, served = engine.variant(request.model_id), engine.deployment.served
                text = await self._host.compute.call(
                    lambda: variant.text_processor.begin(spec, served.cache_tokens)
                )
                await engine.generate(variant, text, emit)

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
                variant = engine.variant(first.model_id)
                result = await engine.call(variant, first.stage, layers, whole, gradient.joined())
            for part in array_parts(result):
                await context.write(pb.CallStageResponse(result=part))

    async def UnloadModel(
        self, request: pb.UnloadModelRequest, context: Context
    ) -> pb.UnloadModelResponse:
        await self._host.unload(request.model_id)
        return pb.UnloadModelResponse()
