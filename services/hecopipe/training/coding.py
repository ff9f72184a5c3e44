"""One step's encoding and decoding, on the codec thread, while the compute thread goes on."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch

from hecopipe.codec.prediction import Tokens
from hecopipe.data.batches import slice_of
from hecopipe.pipeline.messages import StepRequest, TensorMessage
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Plan
from hecopipe.training.flow_codec import FlowCodec
from hecopipe.training.noise import NoiseMeter
from hecopipe.training.updates.pipelined import Send

T = TypeVar("T")
# Runs tasks in order on another thread, and has the stage advanced after each.
Offload = Callable[[Callable[[], Any]], Future[Any]]


class StepCoding:
    def __init__(
        self, request: StepRequest, plan: Plan, codec: FlowCodec, offload: Offload, send: Send
    ) -> None:
        self._request, self._plan, self._codec = request, plan, codec
        self._offload, self._send = offload, send
        self._tasks: deque[Future[Any]] = deque()
        self.noise, self.seconds = NoiseMeter(request.target_tokens), 0.0

    def decode(self, payload: bytes, to: Pass) -> Future[torch.Tensor]:
        return self._start(partial(self._decode, payload, to))

    def send(self, tensor: torch.Tensor, to: Pass) -> None:
        self._start(partial(self._encode_and_send, tensor, to))

    def is_done(self) -> bool:
        """Return whether all tasks have ended. Raise the error of any that has failed."""
        while self._tasks and self._tasks[0].done():
            self._tasks.popleft().result()
        return not self._tasks

    def _start(self, task: Callable[[], T]) -> Future[T]:
        def timed() -> T:
            started, result = time.perf_counter(), task()
            self.seconds += time.perf_counter() - started
            return result

        self._tasks.append(self._offload(timed))
        return self._tasks[-1]

    def _decode(self, payload: bytes, to: Pass) -> torch.Tensor:
        if not to.backward:
            return self._codec.decode_activations(payload, to, self._tokens(to))
        gradient = self._codec.decode_gradient(payload, to, self._request.step)
        self.noise.on_gradient(to, gradient)
        return gradient.values

    def _encode_and_send(self, tensor: torch.Tensor, to: Pass) -> None:
        if self._request.trains:
            encoded = self._codec.encode(tensor, to, self._tokens(to), self._request.step)
            self.noise.on_encoded(tensor, to, encoded)
            payload = encoded.payload
        else:
            payload = self._codec.encode_for_evaluation(tensor)
        message = TensorMessage(to.round, to.segment, to.microbatch, to.backward, payload)
        self._send(self._plan.segments[to.segment].node, message)

    def _tokens(self, to: Pass) -> Tokens:
        part = slice_of(self._request.microbatches, to.microbatch, self._plan.slices)
        return Tokens(part.inputs, part.start)
