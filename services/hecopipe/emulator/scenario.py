"""A network's rate, delay and loss, and the five named scenarios."""

from __future__ import annotations

from dataclasses import dataclass

from hecopipe.emulator.rate import Rate


@dataclass(frozen=True)
class Bursts:
    """Gilbert-Elliott burst loss in continuous time; the lengths are means of exponentials."""

    loss: float
    length_ms: float
    apart_ms: float


@dataclass(frozen=True)
class Scenario:
    rate: Rate
    delay_ms: float = 10.0
    jitter_ms: float = 2.0
    queue_ms: float = 100.0
    loss: float = 0.0
    bursts: Bursts | None = None
    outages: tuple[tuple[float, float], ...] = ()  # (start, length), in seconds
    shared: bool = True  # one half-duplex channel for all hosts, or one for each direction


_STEADY = Rate.constant(20)
# Walking away from the access point and back, with one handover gap.
_MOBILITY = Rate.from_points(
    [
        (0, 20), (1, 20), (2, 18), (3, 16), (4, 14), (5, 12), (6, 10), (7, 8), (8, 6), (9, 4),
        (10, 0), (10.3, 3), (11, 4), (12, 6), (13, 8), (14, 10), (15, 12), (16, 14), (17, 16),
        (18, 18), (19, 20),
    ]
)  # fmt: skip
# A body or a metal door blocks the path for 8 s of every 20.
_OBSTRUCTION = Rate.from_points([(0, 20), (12, 2), (15, 0), (17, 2), (18.5, 2)])
BURSTS = Bursts(loss=0.5, length_ms=50, apart_ms=950)

# These are fixed, so that results compare over time.
SCENARIOS = {
    "stable": Scenario(_STEADY),
    "mobility": Scenario(_MOBILITY),
    "loss": Scenario(_STEADY, loss=0.05),
    "mobility-loss": Scenario(_MOBILITY, loss=0.05),
    "obstruction": Scenario(_OBSTRUCTION, bursts=BURSTS),
}
