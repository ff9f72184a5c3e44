"""A chat's prompts and replies as the model will see them in use.

A template that is given a whole chat often writes it in another way than it writes the prompt for
one reply: it drops a system turn, or earlier reasoning, or opens the reasoning itself. So each
reply is taught after the very prompt that generation would render for it. What a template does
with each kind of chat is found out once, by rendering markers in place of the user's words.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import NamedTuple

from hecopipe.core.errors import TemplateError
from hecopipe.data import inline_tools
from hecopipe.data.escaping import NONCE, escape
from hecopipe.data.messages import Style, as_messages, styles_for
from hecopipe.data.samples import ToolCall, Tools, Turn
from hecopipe.model.tokenizer import Tokenizer

_MARKER = re.compile(f"{NONCE}_[a-z]+_\\d+_")
_ANCHOR, _THINK_END = f"{NONCE}_anchor", f"{NONCE}_think_end"
_THOUGHTS = re.compile(r"\s*(<think>(.*?)</think>\s*)(.*)", re.DOTALL)
_EMPTY_THOUGHTS = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_OPEN_THOUGHTS = re.compile(r"<(\w*:?think\w*)>\s*\Z")
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_MAX_OUTLINES = 1024
_UNLISTED = "the template leaves out the list of tools, so that is put in the system turn"


class Exchange(NamedTuple):
    """Holds a rendered prompt and its reply with the end token. The user's text is escaped."""

    prompt: str
    reply: str
    notes: tuple[str, ...] = ()


class _Outline(NamedTuple):
    """Describes all that a template can branch on in a turn, apart from its text."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int


@dataclass(frozen=True)
class _Layout:
    """Holds the settings with which the template renders one kind of chat without loss."""

    style: Style
    enables_thinking: bool = False
    inserts_reasoning: bool = False  # the template itself would leave it out
    marked_reply: str = ""
    notes: tuple[str, ...] = ()


class ChatFormat:
    """Renders chats in one model's template, and raises `TemplateError` where it cannot."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._layout_of = lru_cache(_MAX_OUTLINES)(self._find_layout)

    def prompt(self, turns: Sequence[Turn], tools: Tools = ()) -> Exchange:
        """Return the text after which the model writes its reply to these turns."""
        if self._needs_tools_inline(turns, tools):
            return _noting(
                inline_tools.NOTE, self.prompt(inline_tools.with_tools_inline(turns, tools))
            )
        layout = self._layout(turns, tools, has_reply=False)
        if _UNLISTED in layout.notes:
            return _noting(_UNLISTED, self.prompt(inline_tools.with_tools_listed(turns, tools)))
        return Exchange(self._render(turns, tools, layout, opens_reply=True), "", layout.notes)

    def exchange(self, turns: Sequence[Turn], tools: Tools = ()) -> Exchange:
        """Return the prompt for the last turn, and what the model must write to give that turn."""
        if self._needs_tools_inline(turns, tools):
            return _noting(
                inline_tools.NOTE, self.exchange(inline_tools.with_tools_inline(turns, tools))
            )
        *history, reply = given = turns
        thoughts = ""
        if not reply.reasoning and (inline := _THOUGHTS.fullmatch(reply.content)):
            thoughts = inline[1]
            reply = reply._replace(reasoning=inline[2].strip(), content=inline[3])
        if not (reply.content.strip() or reply.calls):
            raise TemplateError("its reply has reasoning, and no answer")
        layout = self._layout(turns := [*history, reply], tools, has_reply=True)
        if _UNLISTED in layout.notes:
            return _noting(_UNLISTED, self.exchange(inline_tools.with_tools_listed(given, tools)))
        prompt, text = self._render_exchange(turns, tools, layout, thoughts)
        return Exchange(prompt, self._terminate(text, layout, bool(reply.calls)), layout.notes)

    def _needs_tools_inline(self, turns: Sequence[Turn], tools: Tools) -> bool:
        if not inline_tools.uses_tools(turns, tools):
            return False
        calling = _Outline("user", True, False, 0), _Outline("assistant", False, False, 1)
        return isinstance(self._layout_of(calling, True, True), str)

    def _layout(self, turns: Sequence[Turn], tools: Tools, *, has_reply: bool) -> _Layout:
        outline = tuple(
            _Outline(t.role, bool(t.content.strip()), bool(t.reasoning), len(t.calls))
            for t in turns
        )
        if isinstance(layout := self._layout_of(outline, bool(tools), has_reply), str):
            raise TemplateError(layout)
        return layout

    def _find_layout(
        self, outline: tuple[_Outline, ...], has_tools: bool, has_reply: bool
    ) -> _Layout | str:
        """Return the first layout that loses nothing, or else the plainest style's error text."""
        turns = [_marked_turn(index, each) for index, each in enumerate(outline)]
        history, problems = turns[:-1] if has_reply else turns, []
        tools = _marked_tools() if has_tools else ()
        for style in styles_for(turns):
            try:
                layout = self._checked_prompt(history, tools, _Layout(style))
                return self._checked_reply(turns, tools, layout) if has_reply else layout
            except TemplateError as error:
                problems.append(str(error))
        return problems[0]

    def _checked_prompt(self, turns: Sequence[Turn], tools: Tools, layout: _Layout) -> _Layout:
        text, notes = self._render(turns, tools, layout, opens_reply=True), []
        for turn in turns:
            _check_calls(turn, text)
            if turn.content not in text and not turn.calls:
                raise TemplateError(f"the model's chat template leaves out a {turn.role} turn")
        if layout.style.joins_system:
            notes.append("the template has no place for a system turn, so it joins the user's")
        if tools and tools[0]["function"]["name"] not in text:
            notes.append(_UNLISTED)
        return replace(layout, notes=tuple(notes))

    def _checked_reply(self, turns: Sequence[Turn], tools: Tools, layout: _Layout) -> _Layout:
        reply = turns[-1]
        if reply.reasoning:
            layout = self._for_reasoning(turns, tools, layout)
        text, notes = self._render_exchange(turns, tools, layout)[1], layout.notes
        _check_calls(reply, text)
        if reply.content not in text:
            if not reply.calls:
                raise TemplateError("the model's chat template leaves out the replies")
            notes += ("the template leaves out a reply's text beside its tool calls",)
        return replace(layout, marked_reply=text, notes=notes)

    def _for_reasoning(self, turns: Sequence[Turn], tools: Tools, layout: _Layout) -> _Layout:
        """Return a layout that keeps reasoning, if possible in the template's own place for it."""
        note = "the template writes reasoning only with enable_thinking, so it is taught with that"
        switched = replace(layout, enables_thinking=True, notes=(*layout.notes, note))
        for each in (layout, switched):
            with suppress(TemplateError):
                opening, written = self._tails(turns, tools, each)
                if written.startswith(opening) and turns[-1].reasoning in written:
                    return each
        plain, thinking = (
            self._render(turns[:-1], tools, each, opens_reply=True) for each in (layout, switched)
        )
        opens = _OPEN_THOUGHTS.search(thinking) and not _OPEN_THOUGHTS.search(plain)
        return replace(switched if opens else layout, inserts_reasoning=True)

    def _render_exchange(
        self, turns: Sequence[Turn], tools: Tools, layout: _Layout, thoughts: str = ""
    ) -> tuple[str, str]:
        """Return the prompt, and all that the template writes after it for the reply."""
        *history, reply = turns
        reasoning = reply.reasoning * layout.inserts_reasoning
        # Some templates drop all before a </think>, so hide one that the reply only mentions.
        content = escape(reply.content, self._tokenizer.special).replace("</think>", _THINK_END)
        reply = reply._replace(content=content, reasoning="" if reasoning else reply.reasoning)
        prompt = opening = self._render(history, tools, layout, opens_reply=True)
        written = self._render([*history, reply], tools, layout)
        if not written.startswith(opening):
            opening, written = self._tails([*history, reply], tools, layout)
        shared = _common_start(opening, written)
        if shared != opening:
            shared = _OPEN_TAG.sub("", shared)
        text = written[len(shared) :]
        if reasoning or shared != opening:
            answer = _EMPTY_THOUGHTS.sub("", text).lstrip(" " * bool(reasoning))
            text = self._think_block(prompt, reasoning, thoughts) + answer
        return prompt, text.replace(_THINK_END, "</think>")

    def _think_block(self, prompt: str, reasoning: str, as_in_file: str) -> str:
        """Return the reasoning and think tags that belong between a prompt and its answer."""
        reasoning = escape(reasoning, self._tokenizer.special)
        if opened := _OPEN_THOUGHTS.search(prompt):
            return f"{reasoning}\n</{opened[1]}>\n\n"
        if reasoning and as_in_file and NONCE not in reasoning:
            return as_in_file
        return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""

    def _tails(self, turns: Sequence[Turn], tools: Tools, layout: _Layout) -> tuple[str, str]:
        """Return the text after the last prompt turn, rendered without and with the reply."""
        anchored = [*turns[:-2], turns[-2]._replace(content=_ANCHOR)]
        opening = self._render(anchored, tools, layout, opens_reply=True)
        written = self._render([*anchored, turns[-1]], tools, layout)
        if _ANCHOR not in opening or _ANCHOR not in written:
            raise TemplateError(f"the model's chat template leaves out a {turns[-2].role} turn")
        return opening.rpartition(_ANCHOR)[2], written.rpartition(_ANCHOR)[2]

    def _terminate(self, text: str, layout: _Layout, has_calls: bool) -> str:
        """Cut a reply after the token that ends it, or add the end token if it has none."""
        tokenizer, after_words = self._tokenizer, _MARKER.split(layout.marked_reply)[-1]
        trailer = len(text) - len(_common_start(text[::-1], after_words[::-1]))
        if stop := tokenizer.stops.search(text, trailer):
            return text[: stop.end()]
        if has_calls:  # a call's own closing tags must not become stop tokens
            found = text.find(closing := self._default_end_token, trailer)
            return text[: found + len(closing)] if found >= 0 else text.rstrip() + closing
        special = tokenizer.special.search(text, trailer)
        if special and not text[trailer : special.start()].strip():
            return text[: special.end()]
        return text[:trailer] + tokenizer.end_text

    @cached_property
    def _default_end_token(self) -> str:
        """Return the text of the token that ends a reply without tool calls."""
        reply = self.exchange([Turn("user", "?"), Turn("assistant", "!")]).reply
        return "".join(self._tokenizer.special.findall(reply)[-1:])

    def _render(
        self, turns: Sequence[Turn], tools: Tools, layout: _Layout, *, opens_reply: bool = False
    ) -> str:
        special = self._tokenizer.special
        switches = {"enable_thinking": True, "thinking": True} if layout.enables_thinking else {}
        return self._tokenizer.render(
            as_messages(turns, layout.style, special),
            tools=escape(tools, special) or None,
            add_generation_prompt=opens_reply,
            **switches,
        )


def _noting(note: str, exchange: Exchange) -> Exchange:
    return exchange._replace(notes=(note, *exchange.notes))


def _common_start(first: str, second: str) -> str:
    return first if second.startswith(first) else commonprefix([first, second])  # noqa: RUF071


def _marked_turn(index: int, outline: _Outline) -> Turn:
    def marker(kind: str, number: int = index) -> str:
        return f"{NONCE}_{kind}_{number}_"

    numbers = (1000 * index + number for number in range(outline.calls))
    calls = tuple(ToolCall(marker("name", n), {"key": marker("value", n)}) for n in numbers)
    content, reasoning = marker("content"), marker("reasoning")
    return Turn(
        outline.role, content * outline.has_content, False, reasoning * outline.has_reasoning, calls
    )


def _marked_tools() -> Tools:
    key = {"type": "string", "description": "A key."}
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    function = {"name": f"{NONCE}_tool_0_", "description": "A tool.", "parameters": parameters}
    return ({"type": "function", "function": function},)


def _check_calls(turn: Turn, text: str) -> None:
    for call in turn.calls:
        is_written = call.name in text and call.arguments["key"] in text
        # A template that expects the arguments as text prints them as Python does, not as JSON.
        if not is_written or str(call.arguments) in text:
            raise TemplateError("the model's chat template has no place for tool calls")
