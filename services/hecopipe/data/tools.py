"""Tools and calls to them, as OpenAI's, Hugging Face's and ShareGPT's files write them."""

from __future__ import annotations

from typing import Any

from hecopipe.data.samples import Place, ToolCall, Tools, Unusable
from hecopipe.data.values import as_json, is_missing, parsed


def read_tools(value: Any, name: str, place: Place) -> Tools:
    """Return the JSON schemas of a chat's tools. Plain text is taken for an unrelated column."""
    return tuple(
        {"type": "function", "function": _function(each, f"{name!r} is not a list of tools")}
        for each in _listed(value, name, place)
        if isinstance(each, dict)
    )


def read_calls(value: Any, name: str, place: Place) -> tuple[ToolCall, ...]:
    """Return the calls that one turn makes. OpenAI's files hold the arguments as JSON text."""
    calls = []
    for each in _listed(value, name, place):
        function = _function(each, f"{name!r} is not a list of calls")
        arguments = parsed(function.get("arguments", function.get("parameters")))
        if not isinstance(arguments, dict | None):
            raise Unusable(f"the arguments of {function['name'][:40]!r} are not a JSON object")
        given = as_json(arguments or {}, name, place)
        calls.append(ToolCall(function["name"], given, str(each.get("id") or "")))
    return tuple(calls)


def _listed(value: Any, name: str, place: Place) -> list[Any]:
    if is_missing(value := parsed(value)):
        return []
    listed: list[Any] = as_json(value if isinstance(value, list) else [value], name, place)
    return listed


def _function(value: Any, problem: str) -> dict[str, Any]:
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unusable(f"{problem}, each with a name")
    return function
