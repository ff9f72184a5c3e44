"""The bodies of OpenAI's requests, and what each asks of a model.

Fields that are not named here are ignored. Those that would change the answer, and are not
supported, are refused.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hecopipe.api.errors import ApiError
from hecopipe.data.samples import Place, Turn, Unusable
from hecopipe.data.tools import read_tools
from hecopipe.data.turns import read_turns
from hecopipe.schema.serve_spec import GenerateSpec
from hecopipe.schema.spec import Count

MAX_MESSAGES, MAX_TOOLS = 1000, 128
_PLACE = Place("the request")
# Each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Request(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    seed: int | None = None
    stop: str | list[str] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name, neutral in _UNSUPPORTED.items():
            if name in given and given[name] not in neutral:
                raise ApiError(400, f"{name} is not supported", "unsupported_parameter", name)
        return given

    def spec(self) -> GenerateSpec:
        raise NotImplementedError

    def _spec(self, most_tokens: int, **inputs: Any) -> GenerateSpec:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        sampling = {
            # With no probability to spare, only the likeliest token is left.
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "top_k": self.top_k if self.top_k is None or self.top_k > 0 else 2**31 - 1,
            "seed": None if self.seed is None else self.seed % 2**63,
        }
        penalties = self.model_dump(
            include={"repetition_penalty", "presence_penalty", "frequency_penalty"}
        )
        limits = {"max_new_tokens": most_tokens, "stop": [*filter(None, stops)]}
        return GenerateSpec.model_validate(
            {"uses_defaults": True, **inputs, **sampling, **penalties, **limits}
        )


class CompletionRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]

    def spec(self) -> GenerateSpec:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)):
            if len(prompt) != 1:
                raise ApiError(400, "give one prompt in each request", param="prompt")
            (prompt,) = prompt
        inputs = {"prompt" if isinstance(prompt, str) else "tokens": prompt}
        return self._spec(self.max_tokens or 16, raw=True, **inputs)


class _FunctionName(BaseModel):
    name: Annotated[str, Field(min_length=1)]


class _NamedTool(BaseModel):
    function: _FunctionName


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True

    def spec(self) -> GenerateSpec:
        try:
            turns = read_turns(self.messages, "messages", _PLACE, set())
            tools = read_tools(self.tools, "tools", _PLACE) if self.tool_choice != "none" else ()
        except Unusable as error:
            raise ApiError(400, f"the request cannot be used: {error}") from None
        must_call = "" if self.tool_choice == "required" else None
        if isinstance(self.tool_choice, _NamedTool):
            must_call = self.tool_choice.function.name
        return self._spec(
            self.max_completion_tokens or self.max_tokens or 2**31 - 1,
            messages=list(map(_fields_of, turns)),
            tools=json.dumps(tools, ensure_ascii=False) if tools else "",
            must_call=must_call,
        )


def _fields_of(turn: Turn) -> dict[str, Any]:
    calls = [each._asdict() | {"arguments": json.dumps(each.arguments)} for each in turn.calls]
    names = "role", "content", "reasoning", "call_id"
    return {name: getattr(turn, name) for name in names} | {"calls": calls}
