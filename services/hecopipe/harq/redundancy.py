"""How lossy the path is, and how many repair symbols that calls for."""

from __future__ import annotations

from functools import lru_cache
from math import comb

_MEMORY_PACKETS = 500
# Until this many have been seen, a single loss would say too much.
_MIN_PACKETS = 40
# Above this, repair on request does better than repair sent up front.
_MAX_LOSS = 0.35
_LOSS_STEP = 0.005
# The share of blocks that may need a NACK: where air time is to spare, and where it is scarce.
RARELY, OFTEN = 0.01, 0.3


class LossEstimate:
    def __init__(self) -> None:
        self._packets = self._lost = 0.0

    @property
    def share(self) -> float:
        return self._lost / max(self._packets, _MIN_PACKETS)

    def add(self, packets: int, lost: int) -> None:
        kept = (1 - 1 / _MEMORY_PACKETS) ** packets
        self._packets, self._lost = kept * self._packets + packets, kept * self._lost + lost


def extra_symbols(needed: int, loss: float, failures: float | None) -> int:
    """Return how many symbols to add so that only a share `failures` of blocks need a NACK.

    None means that there is other data to send meanwhile. A NACK's round trip then costs nothing
    and a spare symbol does, so only what loss will surely take is added.
    """
    loss = min(loss, _MAX_LOSS)
    if failures is None:
        return int(needed * loss / 2)
    return _for_failures(needed, round(loss / _LOSS_STEP), failures)


@lru_cache(maxsize=4096)
def _for_failures(needed: int, loss_steps: int, failures: float) -> int:
    loss, extra = loss_steps * _LOSS_STEP, 0
    while True:
        sent = needed + extra
        chances = (comb(sent, n) * loss**n * (1 - loss) ** (sent - n) for n in range(extra + 1))
        if sum(chances) >= 1 - failures:
            return extra
        extra += 1
