"""How lossy the path is, and how many repair symbols that calls for."""

from __future__ import annotations

from functools import lru_cache
from math import comb

_MEMORY_PACKETS = 500
# Until this many have been seen, a single loss would say too much.
_LEAST_PACKETS = 40
# Above this, repair that is asked for does better than repair that is guessed.
_MOST_LOSS = 0.35
_LOSS_STEP = 0.005
_BLOCK_FAILURE = 0.01


class LossEstimate:
    def __init__(self) -> None:
        self._packets = self._lost = 0.0

    @property
    def share(self) -> float:
        return self._lost / max(self._packets, _LEAST_PACKETS)

    def add(self, packets: int, lost: int) -> None:
        kept = (1 - 1 / _MEMORY_PACKETS) ** packets
        self._packets, self._lost = kept * self._packets + packets, kept * self._lost + lost


def extra_symbols(needed: int, loss: float, *, cautious: bool) -> int:
    """What to send beyond `needed`.

    With other data to send meanwhile, a NACK's round trip costs nothing and a spare symbol does,
    so it is only what loss will surely take. Otherwise enough that 99 blocks in 100 need no NACK.
    """
    loss = min(loss, _MOST_LOSS)
    if not cautious:
        return int(needed * loss / 2)
    return _for_rare_failure(needed, round(loss / _LOSS_STEP))


@lru_cache(maxsize=4096)
def _for_rare_failure(needed: int, loss_steps: int) -> int:
    loss, extra = loss_steps * _LOSS_STEP, 0
    while True:
        sent = needed + extra
        chances = (comb(sent, n) * loss**n * (1 - loss) ** (sent - n) for n in range(extra + 1))
        if sum(chances) >= 1 - _BLOCK_FAILURE:
            return extra
        extra += 1
