"""Reading a text that was already put through the model's chat template as the chat that it is."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property

from hecopipe.core.errors import TemplateError
from hecopipe.data.samples import Turn
from hecopipe.data.vocabulary import NONCE, Vocabulary

_ROLES = "user", "assistant"


class ChatParser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def parse(self, text: str) -> list[Turn]:
        """Return the turns, if all of the text is one chat that ends with a reply."""
        vocabulary = self._vocabulary
        if len(self._pieces) != 5:
            return []
        _, to_reply, to_user, to_last_reply, end = self._pieces
        body = text.strip().removeprefix(vocabulary.start_text).lstrip()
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
        return [] if any(map(vocabulary.special.search, words)) else turns

    def _ending(self, end: str) -> str:
        """A file may stop at any of the special tokens that end a chat, or add the end token."""
        cuts = [match.end() for match in self._vocabulary.special.finditer(end)] or [len(end)]
        endings = "|".join(re.escape(end[:cut].rstrip()) for cut in cuts)
        return f"(?:{endings})(?:\\s?{re.escape(self._vocabulary.end_text)})?\\Z"

    @cached_property
    def _pieces(self) -> list[str]:
        """What the template writes before, between and after the words of two exchanges."""
        pieces = self._around(*_ROLES, *_ROLES)
        return pieces if all(pieces[1:4]) else []

    @cached_property
    def _openings(self) -> list[re.Pattern[str]]:
        """How a chat may begin: in the usual way, with a system turn, or with no preamble."""
        start, (usual, _, to_user, _, _) = self._vocabulary.start_text, self._pieces
        closing = self._vocabulary.special.search(to_user)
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
            return self._vocabulary.render(messages).split(NONCE)
        return []
