"""The public handles of a model that is loaded across a cluster's stages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hecopipe.client.calls import ModelCall, rpc_errors
from hecopipe.client.model_names import find_model
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.client.tuned import Tuned
from hecopipe.core.errors import InputError
from hecopipe.pipeline.decoding import Array
from hecopipe.rpc.arrays import ArrayParts, array_parts
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import NotFoundError
from hecopipe.schema.plan import Plan
from hecopipe.schema.serve_spec import CallSpec, GenerateSpec, ServeSpec, parse
from hecopipe.schema.status import size
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import AdapterRef, ModelRef
from hecopipe.v1 import serving_pb2 as pb
from hecopipe.v1 import serving_pb2_grpc


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # the text that it adds; empty while a character is incomplete
    finish: str  # "end", "stop" or "length" on the last token, and empty before
    calls: tuple[CallSpec, ...] = ()  # to tools, on the last token
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which an earlier request had left on the stages


class Model:
    """Generate with a model from `Cluster.load`. If it was unloaded, the next call reloads it."""

    def __init__(
        self,
        name: str,
        spec: ServeSpec,
        client: SchedulerClient,
        say: Callable[[str], None],
        *,
        brings_base: bool = False,
        stays: bool = False,
    ) -> None:
        """With `brings_base`, a cluster that lacks a run's base gets that, and not the merge."""
        self._spec, self._client, self._say, self._stays = spec, client, say, stays
        self._id, self._brings_base = "", False
        if tuned := Tuned.find(name):
            base_paths = tuned.base_paths() if brings_base else None
            self._brings_base = base_paths is not None
            with suppress(NotFoundError):  # the cluster lacks its base
                self._become(tuned.base, tuned.tuning, tuned.paths | (base_paths or {}))
                return
        reference, folder = find_model(name)
        self._become(reference, None, {f: folder / f.name for f in reference.files if folder})

    @property
    def _stub(self) -> serving_pb2_grpc.ServingStub:
        return serving_pb2_grpc.ServingStub(self._client.channel)

    @property
    def is_adapter(self) -> bool:
        """Whether this is a LoRA run that is loaded beside its base."""
        return self._tuning is not None

    def base(self) -> Model:
        """Return the model without its adapter. The two share the loaded weights."""
        base = copy.copy(self)
        base._become(
            self._reference,
            None,
            {f: p for f, p in self._paths.items() if f in self._reference.files},
        )
        return base

    @property
    def stages(self) -> list[Stage]:
        """Return the model's current stages, in order. Losing a node changes them."""
        plan = self._load()
        return [Stage(self, plan, index) for index in range(len(plan.segments))]

    def generate(
        self, prompt: str | Sequence[Mapping[str, str]] | Sequence[int], **options: Any
    ) -> str:
        """Return the whole generated text. The arguments are those of `stream`."""
        return "".join(token.text for token in self.stream(prompt, **options))

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, str]] | Sequence[int],
        *,
        max_new_tokens: int = 100,
        raw: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[Token]:
        """Yield the tokens that follow a text, a list of {"role", "content"}, or a list of ids.

        Decoding is greedy unless a sampling option is given. If the model has a chat template,
        a text becomes the user's turn, unless `raw` is set.
        """
        is_chat = not isinstance(prompt, str) and any(isinstance(each, Mapping) for each in prompt)
        kind = "prompt" if isinstance(prompt, str) else "messages" if is_chat else "tokens"
        options = {
            kind: prompt, "raw": raw, "max_new_tokens": max_new_tokens, "temperature": temperature,
            "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty, "seed": seed,
            "stop": [stop] if isinstance(stop, str) else stop,
        }  # fmt: skip
        return self.request(parse(GenerateSpec, options))

    def request(self, spec: GenerateSpec) -> ModelCall[Token]:
        """Yield the tokens for a whole GenerateSpec. Closing the iterator ends the request."""
        fields = to_fields(spec)
        return ModelCall(
            lambda: self._stub.Generate(pb.GenerateRequest(model_id=self._id, spec=fields)),
            self._load,
            self._token,
        )

    def unload(self) -> None:
        """Free the nodes. A job, another base or ten idle minutes also unload the model."""
        with rpc_errors():
            self._stub.UnloadModel(pb.UnloadModelRequest(model_id=self._id))

    def _token(self, response: pb.GenerateResponse) -> Token:
        for note in response.notes:
            self._say(note)
        calls = tuple(from_message(CallSpec, each) for each in response.calls)
        counts = response.prompt_tokens, response.cached_tokens
        return Token(response.token, response.text, response.finish, calls, *counts)

    def _become(
        self, model: ModelRef, tuning: AdapterRef | None, paths: Mapping[FileRef, Path]
    ) -> None:
        self._reference, self._tuning, self._paths = model, tuning, paths
        self._load()

    def _load(self) -> Plan:
        """Upload what the scheduler lacks, which it may have cleared since, and load the model."""
        self._client.upload(self._paths, lambda _, total: self._say(f"uploading {size(total)}"))
        try:
            return self._load_with(self._tuning)
        except NotFoundError as missing:
            if not (self._brings_base and self._tuning):
                raise
            try:
                self._load_with(None)  # which gets the base from the hub
            except InputError:
                raise missing from None
        return self._load_with(self._tuning)

    def _load_with(self, tuning: AdapterRef | None) -> Plan:
        request = pb.LoadModelRequest(
            model=to_fields(self._reference),
            tuning=to_fields(tuning),
            spec=to_fields(self._spec),
            stays=self._stays,
            is_reload=bool(self._id),
        )
        with rpc_errors():
            for response in self._stub.LoadModel(request):
                if response.progress:
                    self._say(response.progress)
        if tuning == self._tuning:
            self._id = response.model_id
        return from_message(Plan, response.plan)


class Stage:
    """Run one node's layers of a `Model`. Calls change no weights and keep no state."""

    def __init__(self, model: Model, plan: Plan, index: int) -> None:
        self._model, self._index, self._segment = model, index, plan.segments[index]
        self.node, self.layers = self._segment.node, str(self._segment)

    def forward(self, inputs: ArrayLike) -> NDArray[np.float32]:
        """Return the stage's output, which is logits on the last stage. The first takes token ids
        as (rows, tokens); the others take the previous output as (rows, tokens, channels)."""
        return self._call(inputs, None)

    def backward(self, inputs: ArrayLike, gradient: ArrayLike) -> NDArray[np.float32]:
        """Return the loss's gradient for `inputs`, given its `gradient` for `forward(inputs)`.
        On the first stage, return the gradient for the embeddings of `inputs`."""
        return self._call(inputs, gradient)

    def _call(self, inputs: ArrayLike, gradient: ArrayLike | None) -> NDArray[np.float32]:
        model, given = self._model, _as_array(inputs)
        upstream = None if gradient is None else _as_array(gradient)

        def requests() -> Iterator[pb.CallStageRequest]:
            yield pb.CallStageRequest(
                model_id=model._id, stage=self._index, layers=to_fields(self._segment)
            )
            yield from (pb.CallStageRequest(inputs=part) for part in array_parts(given))
            if upstream:
                yield from (pb.CallStageRequest(gradient=part) for part in array_parts(upstream))

        parts = ArrayParts()
        for response in ModelCall(
            lambda: model._stub.CallStage(requests()), model._load, lambda r: r
        ):
            parts.add(response.result)
        result = parts.joined()
        assert result is not None
        return result.values().astype(np.float32, copy=False)


def _as_array(values: ArrayLike) -> Array:
    try:
        return Array.of(np.asarray(values))
    except (ValueError, TypeError) as error:
        raise InputError(f"a stage takes an array of numbers: {error}") from None
