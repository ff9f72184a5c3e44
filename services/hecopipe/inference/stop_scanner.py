"""Finding the first of some strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.has_stopped = stops, False
        self.held = ""  # what may begin a stop string; once one is found, it and all that follows

    def feed(self, text: str, *, is_last: bool) -> str:
        """Return the text that is now known to come before any stop string."""
        held = self.held = self.held + text
        if self.has_stopped:
            return ""
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            cut, self.has_stopped = min(found), True
        else:
            starts = (at for at in range(len(held)) if self._may_stop(held[at:]))
            cut = len(held) if is_last else next(starts, len(held))
        self.held = held[cut:]
        return held[:cut]

    def _may_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
