"""Between a request's words and a model's tokens."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.samples import Turn
from hecopipe.data.vocabulary import encode_escaped
from hecopipe.model.config import context_length, end_tokens, generation_settings
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.pipeline.decoding import Sampling
from hecopipe.schema.serve_spec import GenerateSpec

# Some tokenizers drop a space at the start, so new tokens are decoded after a few of the old.
_CONTEXT_TOKENS = 4
_MAX_CHARACTERS_PER_TOKEN = 100


class TextProcessor:
    def __init__(self, folder: Path, config: PreTrainedConfig) -> None:
        self._tokenizer, self._config = Tokenizer(folder, config.vocab_size), config
        self._chat = ChatFormat(self._tokenizer)
        self._usual, self._ends = generation_settings(folder), end_tokens(folder)
        self.context = context_length(config) or 2**31

    def begin(self, spec: GenerateSpec, most_tokens: int) -> Generation:
        """`most_tokens` is for the prompt and what follows it."""
        tokenizer, most = self._tokenizer, min(most_tokens, self.context)
        turns = [Turn(each.role, each.content) for each in spec.messages]
        if spec.prompt is not None and tokenizer.has_template and not spec.raw:
            turns = [Turn("user", spec.prompt)]
        limit = "the model's context" if most == self.context else "--cache-tokens"
        too_long = InputError(f"the prompt leaves no room in {limit}, of {most:,} tokens")
        if (
            len(spec.prompt or "") + sum(len(each.content) for each in spec.messages)
            > most * _MAX_CHARACTERS_PER_TOKEN
        ):
            raise too_long
        chat = self._chat.prompt(turns) if turns else None
        prompt = encode_escaped(chat.prompt, tokenizer) if chat else self._plain_prompt(spec)
        if len(prompt) >= most:
            raise too_long
        ends = set(self._ends)
        ends.update(tokenizer.end_ids if turns or not ends else ())
        count = min(spec.max_new_tokens, most - len(prompt))
        context = [] if turns else prompt[-_CONTEXT_TOKENS:]
        sampling = self._sampling(spec)
        text = Generation(tokenizer, prompt, context, count, ends, spec.stop, sampling)
        text.notes = chat.notes if chat else ()
        return text

    def _plain_prompt(self, spec: GenerateSpec) -> list[int]:
        tokenizer = self._tokenizer
        if spec.tokens and max(spec.tokens) >= self._config.vocab_size:
            raise InputError(f"the model has no token {max(spec.tokens)}")
        if prompt := list(spec.tokens) or tokenizer.start + tokenizer.encode(spec.prompt or ""):
            return prompt
        if isinstance(start := getattr(self._config, "bos_token_id", None), int):
            return [start]
        raise InputError("the prompt is empty")

    def _sampling(self, spec: GenerateSpec) -> Sampling:
        usual = self._usual.get("repetition_penalty")
        penalty = float(usual) if isinstance(usual, int | float) and usual > 0 else 1.0
        return Sampling(
            float(bool(spec.top_k or spec.top_p)) if spec.temperature is None else spec.temperature,
            spec.top_k or 0,
            spec.top_p or 1.0,
            spec.repetition_penalty or penalty,
            secrets.randbits(63) if spec.seed is None else spec.seed,
        )


class Generation:
    """The tokens so far, the text that they add, and when that is enough."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        context: list[int],
        count: int,
        ends: set[int],
        stops: Sequence[str],
        sampling: Sampling,
    ) -> None:
        self.tokens, self.sampling, self.finish = prompt, sampling, ""
        self.most_tokens = len(prompt) + count
        self.notes: Sequence[str] = ()  # on how the prompt was changed to suit the template
        self._tokenizer, self._ends, self._stops = tokenizer, ends, stops
        self._window, self._decoded_tokens = list(context), len(context)
        self._held = ""  # decoded, and perhaps the start of a stop

    def add(self, token: int) -> str:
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
        before, now = (
            self._tokenizer.decode(each, special=False) for each in (window[:done], window)
        )
        if len(now) <= len(before) or (now.endswith("\ufffd") and not self.finish):
            return ""
        self._window, self._decoded_tokens = window[done:], len(window) - done
        return now[len(before) :]
