"""What stages and the scheduler tell each other. envelope.proto explains the exchange."""

from __future__ import annotations

from dataclasses import dataclass

from hecopipe.status import LinkStats

NO_TARGET = -1
# Not a valid node name, so it can stand beside them.
SCHEDULER = "(scheduler)"
# How many rounds the scheduler hands out before their reports are in. It bounds what a stage holds.
ROUNDS_AHEAD = 4


@dataclass(frozen=True)
class Microbatch:
    rows: int
    inputs: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Round:
    index: int
    step: int
    lr: float
    target_tokens: int
    microbatches: tuple[Microbatch, ...]

    @property
    def trains(self) -> bool:
        return self.step > 0

    def trimmed(self, *, inputs: bool, targets: bool) -> Round:
        """The round with only the tokens that one node needs."""
        microbatches = tuple(
            Microbatch(each.rows, each.inputs if inputs else (), each.targets if targets else ())
            for each in self.microbatches
        )
        return Round(self.index, self.step, self.lr, self.target_tokens, microbatches)


@dataclass(frozen=True)
class Tensor:
    round: int
    segment: int
    microbatch: int
    backward: bool
    payload: bytes


@dataclass(frozen=True)
class TiedGradient:
    round: int
    parameter: str
    payload: bytes


@dataclass(frozen=True)
class Tally:
    round: int
    grad_square: float


@dataclass(frozen=True)
class Commit:
    round: int
    grad_norm: float


@dataclass
class Report:
    round: int
    loss_sum: float = 0.0
    grad_norm: float = 0.0
    activation_values: int = 0
    activation_bytes: int = 0
    gradient_values: int = 0
    gradient_bytes: int = 0
    compute_s: float = 0.0
    wire_bytes: int = 0
    links: tuple[LinkStats, ...] = ()


@dataclass(frozen=True)
class Failure:
    reason: str


StageInput = Round | Tensor | TiedGradient | Tally | Commit
StageOutput = Tensor | TiedGradient | Tally | Commit | Report
