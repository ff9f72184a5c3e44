"""Turning a request's text into prompt tokens, and generated tokens back into text."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.escaping import encode_escaped
from hecopipe.data.samples import Turn
from hecopipe.model.config import context_length, end_tokens, generation_settings
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.pipeline.decoding import Sampling
from hecopipe.schema.serve_spec import GenerateSpec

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
        turns = [Turn(each.role, each.content) for each in spec.messages]
        if spec.prompt is not None and tokenizer.has_template and not spec.raw:
            turns = [Turn("user", spec.prompt)]
        bound = "the model's context" if limit == self.context else "--cache-tokens"
        too_long = InputError(f"the prompt leaves no room in {bound}, of {limit:,} tokens")
        characters = len(spec.prompt or "") + sum(len(each.content) for each in spec.messages)
        if characters > limit * _MAX_CHARACTERS_PER_TOKEN:
            raise too_long
        chat = self._chat.prompt(turns) if turns else None
        prompt = encode_escaped(chat.prompt, tokenizer) if chat else self._plain_prompt(spec)
        if len(prompt) >= limit:
            raise too_long
        ends = set(self._ends)
        ends.update(tokenizer.end_ids if turns or not ends else ())
        total = min(len(prompt) + spec.max_new_tokens, limit)
        context = [] if turns else prompt[-_CONTEXT_TOKENS:]
        notes, sampling = chat.notes if chat else (), self._sampling(spec)
        return Generation(prompt, total, sampling, notes, tokenizer, context, ends, spec.stop)

    def _plain_prompt(self, spec: GenerateSpec) -> list[int]:
        tokenizer = self._tokenizer
        if spec.tokens and max(spec.tokens) >= self._config.get_text_config().vocab_size:
            raise InputError(f"the model has no token {max(spec.tokens)}")
        if prompt := list(spec.tokens) or tokenizer.start + tokenizer.encode(spec.prompt or ""):
            return prompt
        if isinstance(start := getattr(self._config, "bos_token_id", None), int):
            return [start]
        raise InputError("the prompt is empty, and the model has no start token: give some text")

    def _sampling(self, spec: GenerateSpec) -> Sampling:
        default = self._defaults.get("repetition_penalty")
        penalty = float(default) if isinstance(default, int | float) and default > 0 else 1.0
        return Sampling(
            float(bool(spec.top_k or spec.top_p)) if spec.temperature is None else spec.temperature,
            spec.top_k or 0,
            spec.top_p or 1.0,
            spec.repetition_penalty or penalty,
            secrets.randbits(63) if spec.seed is None else spec.seed,
        )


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
    _stops: Sequence[str]
    _held: str = ""  # decoded text that may be the start of a stop string
    finish: str = ""  # why it ended: "end", "length" or "stop"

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
        self._held += self._new_text()
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self.finish = "stop"
            return self._held[: min(found)]
        starts = (at for at in range(len(self._held)) if self._may_stop(at))
        cut = len(self._held) if self.finish else next(starts, len(self._held))
        text, self._held = self._held[:cut], self._held[cut:]
        return text

    def _may_stop(self, at: int) -> bool:
        return any(stop.startswith(self._held[at:]) for stop in self._stops)

    def _new_text(self) -> str:
        window, done = self._window, self._decoded_tokens
        before = self._tokenizer.decode(window[:done], special=False)
        now = self._tokenizer.decode(window, special=False)
        if len(now) <= len(before) or (now.endswith("\ufffd") and not self.finish):
            return ""
        self._window, self._decoded_tokens = window[done:], len(window) - done
        return now[len(before) :]
