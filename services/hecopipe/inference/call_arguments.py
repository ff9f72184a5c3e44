"""The syntaxes in which models write a tool call's arguments.

Each reader gets the text after the tool's name. It returns the arguments and where they end, or
raises `ValueError` if they are not well formed.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hecopipe.core.errors import TemplateError

Read = tuple[dict[str, Any], int]
# It also gets the keys whose values are strings, for a syntax that does not quote those.
Reader = Callable[[str, Container[str]], Read]

_ID_CHARACTERS = 40  # a call's id may stand between its name and its arguments
_MAX_PARENTHESES = 200


class Delimiters(NamedTuple):
    """What a template writes after the name, in a call with two arguments that are strings."""

    before: str  # the first key
    assign: str  # between a key and its value
    between: str  # a value and the next key
    closing: str


def reader_for(around: Delimiters) -> Reader:
    if re.search(r'\{\s*"\Z', around.before):
        return partial(_read_json, len(around.before) + _ID_CHARACTERS)
    if around.before == "(":
        return _read_keywords
    if around.before == "{" and around.assign[1:]:
        return partial(_read_bare_keys, around.assign[1:])
    if (value_end := re.match(r"\s*</[^>]+>", around.between)) and "<" in around.before:
        key_start = re.escape(around.before[around.before.rindex("<") :])
        assign = re.escape(around.assign).replace("true", r"\w+")  # whether it is a string
        pair = re.compile(f"(?s){key_start}([\\w.-]+){assign}(.*?){re.escape(value_end[0])}")
        if call_end := re.search("</[^>]+>", around.closing[value_end.end() :]):
            return partial(_read_tags, pair, call_end[0])
    raise TemplateError("the way in which the model's chat template writes tool calls is not known")


def _read_json(within: int, text: str, _: Container[str]) -> Read:
    return json.JSONDecoder().raw_decode(text, text.index("{", 0, within))


def _read_bare_keys(quote: str, text: str, strings: Container[str]) -> Read:
    """Read JSON whose keys have no quotes, and whose strings have a token for those."""
    pieces = (
        json.dumps(piece) if index % 2 else re.sub(r"([\w.-]+):", r'"\1":', piece)
        for index, piece in enumerate(text.split(quote))
    )
    arguments, end = _read_json(1, converted := "".join(pieces), strings)
    # The conversion has kept every brace.
    return arguments, [*re.finditer("}", text)][converted.count("}", 0, end) - 1].end()


def _read_keywords(text: str, _: Container[str]) -> Read:
    """Read a Python call. It ends at the first parenthesis with which it can be parsed."""
    for end in [each.end() for each in re.finditer(r"\)", text)][:_MAX_PARENTHESES]:
        with suppress(SyntaxError):
            call = ast.parse(f"f{text[:end]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords):
                return {str(k.arg): _python_value(ast.unparse(k.value)) for k in call.keywords}, end
    raise ValueError("the call is cut short")


def _read_tags(pair: re.Pattern[str], call_end: str, text: str, strings: Container[str]) -> Read:
    found = pair.findall(text[: (end := text.index(call_end))])
    return {key: value if key in strings else _python_value(value) for key, value in found}, end


def _python_value(text: str) -> Any:
    """Return the value that is written as JSON or as Python, or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text
