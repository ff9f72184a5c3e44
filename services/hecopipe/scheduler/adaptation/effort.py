"""Choosing between the codec's thorough mode and its light one, which sends more bits."""

from __future__ import annotations

# Measured on a CPU: the light mode takes this share of the thorough one's time.
_LIGHT_SHARE = 0.45
# Coding that takes more of the compute time than this costs more than its saving on a free link.
_COSTLY_SHARE = 0.3
_EMA_WEIGHT = 0.3


class CodingEffort:
    def __init__(self) -> None:
        self.is_light = False
        self._thorough_share: float | None = None  # of the compute time

    def on_step(self, coding_s: float, compute_s: float) -> None:
        if not compute_s:
            return
        share = coding_s / compute_s / (_LIGHT_SHARE if self.is_light else 1)
        known = share if self._thorough_share is None else self._thorough_share
        self._thorough_share = known + _EMA_WEIGHT * (share - known)

    def decide(self, *, channel_is_full: bool) -> bool:
        """Return whether to code lightly now."""
        self.is_light = not channel_is_full and (self._thorough_share or 0) > _COSTLY_SHARE
        return self.is_light
