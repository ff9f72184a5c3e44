"""A model's tokens as OpenAI's responses, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from hecopipe.api.requests import ChatRequest, Request
from hecopipe.client.model import Token

Json = dict[str, Any]


class Reply:
    def __init__(self, request: Request, model: str) -> None:
        self._request, self._is_chat = request, isinstance(request, ChatRequest)
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model

    def whole(self, tokens: Sequence[Token]) -> Json:
        text, last = "".join(each.text for each in tokens), tokens[-1]
        content: Json = {"text": text}
        if calls := self._calls(last):
            content = {"message": {"content": text.strip() or None, "tool_calls": calls}}
        elif self._is_chat:
            content = {"message": {"content": text}}
        if self._is_chat:
            content["message"] |= {"role": "assistant", "refusal": None}
        body = self._body("chat.completion", [_choice(content, last)])
        return body | {"usage": _usage(last, len(tokens))}

    async def chunks(self, tokens: AsyncIterator[Token]) -> AsyncIterator[Json]:
        count = 0
        async for token in tokens:
            if (count := count + 1) == 1 and self._is_chat:
                yield self._chunk({"role": "assistant", "content": ""})
            if token.text:
                yield self._chunk({"content": token.text})
        for index, call in enumerate(self._calls(token)):
            yield self._chunk({"tool_calls": [{"index": index} | call]})
        yield self._chunk({}, token)
        if self._request.stream_options.include_usage:
            yield self._body("chat.completion.chunk", []) | {"usage": _usage(token, count)}

    def _chunk(self, delta: Json, last: Token | None = None) -> Json:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._body("chat.completion.chunk", [_choice(content, last)])

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": kind if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _calls(self, last: Token) -> list[Json]:
        is_single = isinstance(self._request, ChatRequest) and not self._request.parallel_tool_calls
        return [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in last.calls[: 1 if is_single else None]
        ]


def _choice(content: Json, last: Token | None) -> Json:
    reason = None
    if last:
        reason = "length" if last.finish == "length" else "tool_calls" if last.calls else "stop"
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def _usage(last: Token, generated: int) -> Json:
    return {
        "prompt_tokens": last.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": last.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
    }
