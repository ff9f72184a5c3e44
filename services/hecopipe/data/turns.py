"""A conversation as OpenAI's, Hugging Face's and ShareGPT's files have it."""

from __future__ import annotations

import ast
import json
from contextlib import suppress
from typing import Any

from hecopipe.data.samples import Place, Turn

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant",
}  # fmt: skip
_TOOL_ROLES = {"tool", "function", "function_call", "observation", "ipython"}
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class Unusable(Exception):
    """The record is sound, and has nothing to train on. It is skipped, and reported."""


def checked_text(value: Any, what: str, place: Place) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        kind = _KINDS.get(type(value), type(value).__name__)
        raise place.error(f"the field {what} is {kind}, and must be text")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise place.error(f"the field {what} has {half}, which is half a character") from None
    return value


def is_turn(value: Any) -> bool:
    role = value.get("role") or value.get("from") if isinstance(value, dict) else None
    is_known = isinstance(role, str) and role.strip().lower() in {*_ROLES, *_TOOL_ROLES}
    return is_known and bool(value.keys() & {"content", "value"})


def read_history(value: Any, place: Place) -> list[Turn]:
    """Alpaca's earlier exchanges. Text under that name is some other column."""
    value = _parsed(value) if isinstance(value, str) else value
    turns = []
    for pair in value if isinstance(value, list) else ():
        if not isinstance(pair, list) or len(pair) != 2:
            raise place.error("the field 'history' must be a list of [prompt, reply]")
        asked, answered = (checked_text(each, "'history'", place) for each in pair)
        turns += [Turn("user", asked), Turn("assistant", answered, bool(answered.strip()))]
    return turns


def read_turns(value: Any, name: str, place: Place) -> list[Turn]:
    """Up to the last one that is taught."""
    if isinstance(value, str):
        value = _parsed(value)
    if value in (None, []):
        raise Unusable(f"{name!r} is empty")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise place.error(f"the field {name!r} must be a list of turns, each with role and content")
    turns = [_turn(each, f"{name}[{index}]", place) for index, each in enumerate(value)]
    while turns and not turns[-1].is_taught:
        turns.pop()
    if not turns:
        raise Unusable("it has no reply by the assistant")
    return turns


def _parsed(cell: str) -> Any:
    """A table's cell holds JSON, or what pandas makes of a list."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell.strip() or None


def _turn(said: dict[Any, Any], path: str, place: Place) -> Turn:
    fields = {str(key).strip().lower(): value for key, value in said.items()}
    role = checked_text(fields.get("role") or fields.get("from"), f"'{path}.role'", place)
    role = role.strip().lower()
    if role in _TOOL_ROLES or fields.get("tool_calls") or fields.get("function_call"):
        raise Unusable("it calls tools, which are not trained")
    if role not in _ROLES:
        raise place.error(f"{path} has the role {role[:40]!r}: use system, user or assistant")
    if not fields.keys() & {"content", "value", "text"}:
        raise place.error(f"{path} has no content")
    content = fields.get("content") or fields.get("value") or fields.get("text")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if any(part.get("type", "text") != "text" for part in content):
            raise Unusable("it has parts that are not text")
        content = "".join(checked_text(p.get("text"), f"'{path}.content'", place) for p in content)
    text = checked_text(content, f"'{path}.content'", place)
    is_taught = _ROLES[role] == "assistant" and bool(text.strip()) and fields.get("weight") != 0
    return Turn(_ROLES[role], text, is_taught)
