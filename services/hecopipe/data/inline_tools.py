"""Tools and calls as ordinary text, for a chat template that has no place for them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from hecopipe.data.samples import Tools, Turn

NOTE = "the template has no place for tools, so they are written as text, in <tool_call> tags"
_HOW_TO_CALL = '\nTo call one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>'


def uses_tools(turns: Sequence[Turn], tools: Tools) -> bool:
    return bool(tools) or any(turn.calls or turn.role == "tool" for turn in turns)


def with_tools_inline(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    """List the tools in the system turn, put calls in replies, and make results the user's."""
    plain: list[Turn] = []
    for index, turn in enumerate(turns):
        calls = (_json({"name": each.name, "arguments": each.arguments}) for each in turn.calls)
        lines = [turn.content, *(f"<tool_call>\n{each}\n</tool_call>" for each in calls)]
        if turn.role == "tool":
            earlier = plain.pop().content if index and turns[index - 1].role == "tool" else ""
            lines = [earlier, f"<tool_response>\n{turn.content}\n</tool_response>"]
        role = "user" if turn.role == "tool" else turn.role
        plain.append(turn._replace(role=role, content="\n".join(filter(None, lines)), calls=()))
    return with_tools_listed(plain, tools, _HOW_TO_CALL) if tools else plain


def with_tools_listed(turns: Sequence[Turn], tools: Tools, after: str = "") -> list[Turn]:
    listed = "\n".join(["You can call these tools:", *(_json(each["function"]) for each in tools)])
    own = [turns[0].content] if turns[0].role == "system" else []
    return [Turn("system", "\n\n".join([*own, listed + after])), *turns[len(own) :]]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
