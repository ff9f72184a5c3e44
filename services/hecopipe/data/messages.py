"""Turns as the messages that a chat template takes. Templates differ in what they accept."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from hecopipe.data.escaping import escape
from hecopipe.data.samples import Turn


class Style(NamedTuple):
    """Selects how turns are passed to a template. The default is transformers' convention."""

    joins_system: bool = False  # to the next user turn, for a template that has no such role
    short_ids: bool = False  # Mistral's templates demand nine letters or digits
    text_arguments: bool = False  # as OpenAI's API has them
    null_content: bool = False  # some write a turn's calls only if it has no content at all


def styles_for(turns: Sequence[Turn]) -> Iterator[Style]:
    """Yield the styles that differ for these turns, the plainest first."""
    has_system = any(turn.role == "system" for turn in turns)
    has_calls = any(turn.calls for turn in turns)
    choices = ({False, matters} for matters in (has_system, has_calls, has_calls, has_calls))
    return map(Style._make, product(*map(sorted, choices)))


def as_messages(
    turns: Sequence[Turn], style: Style, special: re.Pattern[str]
) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    unanswered: dict[str, str] = {}  # the tool's name, by the call's id
    for index, turn in enumerate(_without_system(turns) if style.joins_system else turns):
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if turn.reasoning:
            message["reasoning_content"] = message["thinking"] = turn.reasoning
        if turn.calls:
            unanswered, message["tool_calls"] = {}, []
            message["content"] = turn.content or (None if style.null_content else "")
        for number, call in enumerate(turn.calls):
            call_id = _id(call.id or f"call_{index}_{number}", style)
            unanswered[call_id] = call.name
            text = json.dumps(call.arguments, ensure_ascii=False)
            arguments = text if style.text_arguments else call.arguments
            function = {"name": call.name, "arguments": arguments}
            message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        if turn.role == "tool":
            answered = _id(turn.call_id, style) if turn.call_id else next(iter(unanswered), "")
            message |= {"tool_call_id": answered, "name": unanswered.pop(answered, "")}
        messages.append(escape(message, special))
    return messages


def _id(given: str, style: Style) -> str:
    is_fit = not style.short_ids or (len(given) == 9 and given.isalnum())
    return given if is_fit else hashlib.sha256(given.encode()).hexdigest()[:9]


def _without_system(turns: Sequence[Turn]) -> Iterator[Turn]:
    pending: list[str] = []
    for turn in turns:
        if turn.role == "system":
            pending += filter(None, [turn.content.strip()])
        elif turn.role == "user":
            yield turn._replace(content="\n\n".join([*pending, turn.content]))
            pending = []
        else:
            yield turn
