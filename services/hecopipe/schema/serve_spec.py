"""How to load a model, and how to generate. serving.proto explains each field."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from hecopipe.schema.spec import CarrierName, CodecName, Count, CountOrZero, Frozen, Spec, checked

T = TypeVar("T")

MAX_ADAPTERS = 8  # beside one base; for another, the base is loaded anew


class ServeSpec(Spec):
    stages: Count | None = None
    codec: CodecName = "fp32"
    frozen: Frozen = "auto"
    carrier: CarrierName = "auto"
    cache_tokens: Count = 4096


class CallSpec(Spec):
    name: str
    arguments: str  # a JSON object
    id: str = ""


class ChatTurn(Spec):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str = ""
    calls: tuple[CallSpec, ...] = ()
    call_id: str = ""


class GenerateSpec(Spec):
    prompt: str | None = None
    messages: tuple[ChatTurn, ...] = ()
    tokens: tuple[CountOrZero, ...] = ()
    raw: bool = False
    max_new_tokens: Count = 100
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...], Field(max_length=64)
    ] = ()
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    uses_defaults: bool = False
    tools: str = ""
    must_call: str | None = None

    @model_validator(mode="after")
    def _check_input(self) -> GenerateSpec:
        if (self.prompt is not None) + bool(self.messages) + bool(self.tokens) != 1:
            raise ValueError("give exactly one of a prompt, messages or tokens")
        if self.raw and self.messages:
            raise ValueError("messages need the chat template: leave out --raw")
        if self.tools and not self.messages:
            raise ValueError("tools go with messages, and not with a prompt or tokens")
        try:
            json.dumps(self.model_dump(), ensure_ascii=False).encode()
        except UnicodeError:
            raise ValueError("the prompt is not valid Unicode: set the terminal to UTF-8") from None
        return self


def parse(kind: type[T], options: Mapping[str, Any]) -> T:
    """Validate options, taking the default for any that is None. Raise `InputError` if invalid."""
    return checked(kind, {name: value for name, value in options.items() if value is not None})
