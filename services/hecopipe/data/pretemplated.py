"""Parsing a text that is already in the model's chat template back into turns."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property

from hecopipe.core.errors import TemplateError
from hecopipe.data.escaping import NONCE
from hecopipe.data.samples import Turn
from hecopipe.model.tokenizer import Tokenizer

_ROLES = "user", "assistant"


class ChatParser:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def parse(self, text: str) -> list[Turn]:
        """Return the turns if the whole text is one chat that ends with a reply, or else []."""
        if len(self._pieces) != 5:
            return []
        _, to_reply, to_user, to_last_reply, end = self._pieces
        body = text.strip().removeprefix(self._tokenizer.start_text).lstrip()
        if not (closing := re.search(self._ending(end), body)):
            return []
        if not (opening := next(filter(None, (p.match(body) for p in self._openings)), None)):
            return []
        turns = [Turn("system", each) for each in opening.groups()]
        replies = sorted({to_reply, to_last_reply}, key=len, reverse=True)
        for exchange in body[opening.end() : closing.start()].split(to_user):
            contents = re.split("|".join(map(re.escape, replies)), exchange)
            if len(contents) != 2:
                return []
            turns += [Turn("user", contents[0]), Turn("assistant", contents[1], is_taught=True)]
        words = (re.sub("</?think>", "", turn.content) for turn in turns)
        return [] if any(map(self._tokenizer.special.search, words)) else turns

    def _ending(self, end: str) -> str:
        """Return a regex for the chat's `end`, cut after any special token or with EOS added."""
        cuts = [match.end() for match in self._tokenizer.special.finditer(end)] or [len(end)]
        endings = "|".join(re.escape(end[:cut].rstrip()) for cut in cuts)
        return f"(?:{endings})(?:\\s?{re.escape(self._tokenizer.end_text)})?\\Z"

    @cached_property
    def _pieces(self) -> list[str]:
        """Return what the template writes before, between and after the turns of two exchanges."""
        pieces = self._around(*_ROLES, *_ROLES)
        return pieces if all(pieces[1:4]) else []

    @cached_property
    def _openings(self) -> list[re.Pattern[str]]:
        """Return patterns for a chat's start: as usual, with a system turn, or without preamble."""
        start, (usual, _, to_user, _, _) = self._tokenizer.start_text, self._pieces
        closing = self._tokenizer.special.search(to_user)
        with_system = self._around("system", *_ROLES)[:-2]
        openings = [[usual], with_system, [to_user[closing.end() if closing else 0 :]]]
        patterns = (
            "(.*?)".join(map(re.escape, [first.lstrip().removeprefix(start).lstrip(), *rest]))
            for first, *rest in filter(None, openings)
        )
        return [re.compile(each, re.DOTALL) for each in patterns]

    def _around(self, *roles: str) -> list[str]:
        with suppress(TemplateError):
            messages = [{"role": role, "content": NONCE} for role in roles]
            return self._tokenizer.render(messages).split(NONCE)
        return []
