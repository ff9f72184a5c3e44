"""A conversation as OpenAI's, Hugging Face's and ShareGPT's files have it."""

from __future__ import annotations

import json
from typing import Any

from hecopipe.data.samples import Place, Turn, Unusable
from hecopipe.data.tools import read_calls
from hecopipe.data.values import as_json, as_text, checked_text, is_missing, is_off, parsed

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
    "tool_response": "tool",
}  # fmt: skip
_CALLING_ROLES = "function_call", "tool_call"  # their content is the call
_CONTENT = "content", "value", "text"
_REASONING = "reasoning_content", "reasoning", "thinking"
_CALLS = "tool_calls", "function_call"
_FLAGS = "weight", "loss_weight", "loss", "train", "training"
_KNOWN = {"role", "from", "tool_call_id", *_CONTENT, *_REASONING, *_CALLS, *_FLAGS}
_TEXT_PARTS = "text", "input_text", "output_text"


def is_turn(value: Any) -> bool:
    role = value.get("role") or value.get("from") if isinstance(value, dict) else None
    is_known = isinstance(role, str) and role.strip().lower() in _ROLES
    return is_known and bool(value.keys() & {"content", "value", *_CALLS})


def holds_turns(value: Any) -> bool:
    """Return whether a prompt or a completion is given as a turn, or as a list of turns."""
    if isinstance(value, str) and value.lstrip().startswith(("[{", "[\n", "[ ")):
        value = parsed(value)
    return is_turn(value[0] if isinstance(value, list) and value else value)


def read_history(value: Any, place: Place) -> list[Turn]:
    """Return the turns in Alpaca's `history`. Plain text is taken for an unrelated column."""
    turns = []
    for pair in value if isinstance(value := parsed(value), list) else ():
        if not isinstance(pair, list) or len(pair) != 2:
            raise place.error("the field 'history' must be a list of [prompt, reply]")
        asked, answered = (as_text(each, "history", place) for each in pair)
        turns += [Turn("user", asked), Turn("assistant", answered, bool(answered.strip()))]
    return turns


def read_turns(value: Any, name: str, place: Place, notes: set[str]) -> list[Turn]:
    """Return a field's turns, and add to `notes` whatever in them is not used."""
    value = [value] if is_turn(value := parsed(value)) else value
    if is_missing(value):
        raise Unusable(f"{name!r} is empty")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise place.error(f"the field {name!r} must be a list of turns, each with role and content")
    turns: list[Turn] = []
    for index, each in enumerate(value):
        turn = _turn(each, f"{name}[{index}]", place, notes)
        follows_reply = bool(turns) and turns[-1].role == "assistant"
        if follows_reply and turn.calls and not (turn.content or turn.reasoning):
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)  # parallel calls
        else:
            turns.append(turn)
    return turns


def teachable(turns: list[Turn], notes: set[str]) -> tuple[Turn, ...]:
    """Return the turns up to the last that is taught, or raise `Unusable`."""
    if turns and turns[0].is_taught:  # a model is never asked to speak first
        turns = [turns[0]._replace(is_taught=False), *turns[1:]]
        notes.add("a reply that opens a chat has no prompt, and is kept only as context")
    taught = [index for index, turn in enumerate(turns) if turn.is_taught]
    if not taught:
        raise Unusable("it has no reply by the assistant to teach")
    if taught[-1] + 1 < len(turns):
        notes.add("the turns after the last reply that is taught are left out")
    if any(turn.role == "user" and not turn.content.strip() for turn in turns[: taught[-1]]):
        raise Unusable("a user's turn is empty, so the reply would answer nothing")
    return tuple(turns[: taught[-1] + 1])


def _turn(record: dict[Any, Any], path: str, place: Place, notes: set[str]) -> Turn:
    fields = {str(key).strip().lower(): value for key, value in record.items()}

    def first(names: tuple[str, ...]) -> Any:
        return next((fields[name] for name in names if not is_missing(fields.get(name))), None)

    named = checked_text(first(("role", "from")), f"{path}.role", place).strip().lower()
    if (role := _ROLES.get(named)) is None:
        raise place.error(
            f"{path} has the role {named[:40]!r}: use system, user, assistant or tool"
        )
    if not fields.keys() & {*_CONTENT, *_CALLS}:
        raise place.error(f"{path} has no content")
    if first(("images", "image", "audio")):
        raise Unusable("it has pictures or sound, which a language model cannot be shown")
    content, calls = first(_CONTENT), first(_CALLS)
    if named in _CALLING_ROLES:
        content, calls = None, calls or content
    text, thoughts = _content(content, role, f"{path}.content", place)
    thoughts = thoughts or checked_text(first(_REASONING), f"{path}.reasoning", place)
    made = read_calls(calls, f"{path}.tool_calls", place)
    is_taught = role == "assistant" and bool(text.strip() or made)
    for key, value in fields.items():
        if key in _FLAGS and is_off(value):
            is_taught = False
        elif key in _FLAGS and isinstance(value, float | int) and 0 < value != 1:
            notes.add(f"a turn's {key!r} counts as 1 unless it is 0")
        elif key not in _KNOWN and not is_missing(value) and (role, key) != ("tool", "name"):
            notes.add(f"a turn's field {key[:40]!r} is not used")
    call_id = as_text(fields.get("tool_call_id"), f"{path}.tool_call_id", place)
    return Turn(role, text, is_taught, thoughts, made, call_id)


def _content(content: Any, role: str, path: str, place: Place) -> tuple[str, str]:
    """Return a turn's text, and any reasoning that is among its parts."""
    if isinstance(content, list) and all(map(_is_part, content)):
        parts: dict[bool, list[str]] = {False: [], True: []}
        for part in ({"text": each} if isinstance(each, str) else each for each in content):
            kind = part.get("type") or "text"
            if kind not in (*_TEXT_PARTS, *_REASONING):
                raise Unusable(f"it has a part that is not text, but {str(kind)[:40]!r}")
            value = next((part[k] for k in (*_CONTENT, kind) if not is_missing(part.get(k))), None)
            parts[kind in _REASONING] += filter(None, [as_text(value, path, place)])
        return "\n".join(parts[False]), "\n".join(parts[True])
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(as_json(content, path, place), ensure_ascii=False), ""
    return as_text(content, path, place), ""


def _is_part(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and bool({"type", "text"} & {*value}))
