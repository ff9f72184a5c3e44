"""Guessing a text's next tokens from its own earlier ones, which is called prompt lookup.

The stages check a draft in the same trip round the ring as the next token, and keep only what they
would have sampled anyway. So a draft changes no output.
"""

from __future__ import annotations

from collections.abc import Sequence

_MATCH_TOKENS = 3
_FIRST_DRAFT, _MAX_DRAFT = 3, 12


class PromptLookup:
    def __init__(self) -> None:
        self._followed_at: dict[tuple[int, ...], int] = {}
        self._indexed, self._length = _MATCH_TOKENS, _FIRST_DRAFT

    def draft(self, tokens: Sequence[int], most: int) -> Sequence[int]:
        """Return what followed the last few tokens when they last came up, if they did."""
        for end in range(self._indexed, len(tokens)):
            self._followed_at[tuple(tokens[end - _MATCH_TOKENS : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        start = self._followed_at.get(tuple(tokens[-_MATCH_TOKENS:]), len(tokens))
        return tokens[start : start + min(self._length, most)]

    def on_checked(self, drafted: int, accepted: int) -> None:
        """Adapt the drafts' length, since a wrong token takes a slow device as long as any."""
        if drafted:
            self._length = (
                min(2 * self._length, _MAX_DRAFT) if accepted == drafted else accepted + 1
            )
