"""Turning a request's text into prompt tokens, and generated tokens back into text."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.escaping import encode_escaped
from hecopipe.data.samples import Place, ToolCall, Tools, Turn, Unusable
from hecopipe.data.tools import read_calls, read_tools
from hecopipe.inference.stop_scanner import StopScanner
from hecopipe.inference.tool_calls import CallFormat, CallReader
from hecopipe.model.config import context_length, end_tokens, generation_settings
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.pipeline.decoding import Sampling
from hecopipe.schema.serve_spec import ChatTurn, GenerateSpec

# Some tokenizers drop a space at the start, so new tokens are decoded after a few of the old.
_CONTEXT_TOKENS = 4
_MAX_CHARACTERS_PER_TOKEN = 100


class TextProcessor:
    def __init__(self, folder: Path, config: PreTrainedConfig) -> None:
        self._tokenizer, self._config = (
            Tokenizer(folder, config.get_text_config().vocab_size),
            config,
        )
        self._chat = ChatFormat(self._tokenizer)
        self._defaults, self._ends = generation_settings(folder), end_tokens(folder)
        self.context = context_length(config) or 2**31

    def begin(self, spec: GenerateSpec, max_tokens: int) -> Generation:
        """Start a generation whose prompt and output together have at most `max_tokens`."""
        tokenizer, limit = self._tokenizer, min(max_tokens, self.context)
        turns, tools = _read_chat(spec)
        if spec.prompt is not None and tokenizer.has_template and not spec.raw:
            turns = [Turn("user", spec.prompt)]
        bound = "the model's context" if limit == self.context else "--cache-tokens"
        too_long = InputError(f"the prompt leaves no room in {bound}, of {limit:,} tokens")
        characters = len(spec.prompt or spec.tools) + sum(len(m.content) for m in spec.messages)
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise too_long
        chat = self._chat.prompt(turns, tools) if turns else None
        begun = "" if spec.must_call is None else self._call_format.start(spec.must_call)
        prompt = (
            encode_escaped(chat.prompt + begun, tokenizer) if chat else self._plain_prompt(spec)
        )
        if len(prompt) >= limit:
            raise too_long
        ends = set(self._ends)
        ends.update(tokenizer.end_ids if turns or not ends else ())
        total = min(len(prompt) + spec.max_new_tokens, limit)
        context = [] if turns and not begun else prompt[-_CONTEXT_TOKENS:]
        notes, sampling = chat.notes if chat else (), self._sampling(spec, len(prompt))
        reader = (
            self._call_format.reader(tools, tokenizer.special, spec.must_call) if tools else None
        )
        stops = StopScanner(spec.stop)
        return Generation(prompt, total, sampling, notes, tokenizer, context, ends, stops, reader)

    @cached_property
    def _call_format(self) -> CallFormat:
        return CallFormat(self._chat)

    def _plain_prompt(self, spec: GenerateSpec) -> list[int]:
        tokenizer = self._tokenizer
        if spec.tokens and max(spec.tokens) >= self._config.get_text_config().vocab_size:
            raise InputError(f"the model has no token {max(spec.tokens)}")
        if prompt := list(spec.tokens) or tokenizer.start + tokenizer.encode(spec.prompt or ""):
            return prompt
        if isinstance(start := getattr(self._config, "bos_token_id", None), int):
            return [start]
        raise InputError("the prompt is empty, and the model has no start token: give some text")

    def _sampling(self, spec: GenerateSpec, prompt_tokens: int) -> Sampling:
        def default(name: str, otherwise: float) -> float:
            value = self._defaults.get(name)
            return float(value) if isinstance(value, int | float) and value > 0 else otherwise

        temperature, top_k, top_p = (
            float(bool(spec.top_k or spec.top_p) and not spec.uses_defaults),
            0,
            1.0,
        )
        if spec.uses_defaults and self._defaults.get("do_sample"):
            temperature, top_k = default("temperature", 1), int(min(default("top_k", 0), 2**31))
            top_p = default("top_p", 1)
        return Sampling(
            temperature if spec.temperature is None else spec.temperature,
            spec.top_k or top_k,
            spec.top_p or top_p,
            spec.repetition_penalty or default("repetition_penalty", 1),
            secrets.randbits(63) if spec.seed is None else spec.seed,
            spec.presence_penalty,
            spec.frequency_penalty,
            prompt_tokens,
        )


def _read_chat(spec: GenerateSpec) -> tuple[list[Turn], Tools]:
    def turn(given: ChatTurn) -> Turn:
        calls = read_calls([each.model_dump() for each in given.calls], "calls", place)
        return Turn(given.role, given.content, False, given.reasoning, calls, given.call_id)

    place = Place("the request")
    try:
        turns, tools = list(map(turn, spec.messages)), read_tools(spec.tools, "tools", place)
    except Unusable as error:
        raise InputError(str(error)) from None
    names = [each["function"]["name"] for each in tools]
    if spec.must_call is not None and not (names and spec.must_call in ("", *names)):
        raise InputError(
            f"the tool that must be called is not among the tools, {json.dumps(names)}"
        )
    return turns, tools


@dataclass(eq=False)
class Generation:
    """One request's tokens, with incremental decoding and the conditions that stop it."""

    tokens: list[int]  # the prompt, then the output
    most_tokens: int  # the limit on `tokens`
    sampling: Sampling
    notes: Sequence[str]  # on how the prompt was changed to suit the chat template
    _tokenizer: Tokenizer
    _window: list[int]  # a few decoded tokens for context, then those not yet decoded
    _ends: set[int]
    _stops: StopScanner
    _calls: CallReader | None
    finish: str = ""  # why it ended: "end", "length" or "stop"
    cached_tokens: int = 0  # of the prompt

    def __post_init__(self) -> None:
        self._decoded_tokens = len(self._window)

    def add(self, token: int) -> str:
        """Append a token, and return the text that can now be shown."""
        self.tokens.append(token)
        if token in self._ends:
            self.finish = "end"
        else:
            self._window.append(token)
            self.finish = "length" if len(self.tokens) == self.most_tokens else ""
        text = self._stops.feed(self._new_text(), is_last=bool(self.finish))
        self.finish = "stop" if self._stops.has_stopped else self.finish
        return self._calls.feed(text, is_last=bool(self.finish)) if self._calls else text

    @property
    def calls(self) -> Sequence[ToolCall]:
        """Return the tool calls that were made, once the text has ended."""
        return self._calls.calls if self._calls else ()

    def _new_text(self) -> str:
        window, done = self._window, self._decoded_tokens
        special = self._calls is not None  # those may mark a call
        before = self._tokenizer.decode(window[:done], special=special)
        now = self._tokenizer.decode(window, special=special)
        if len(now) <= len(before) or (now.endswith("\ufffd") and not self.finish):
            return ""
        self._window, self._decoded_tokens = window[done:], len(window) - done
        return now[len(before) :]
