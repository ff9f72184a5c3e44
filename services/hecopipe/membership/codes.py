"""Join codes: making them, reading them as people type them, and ending them."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import dataclass, field
from enum import IntEnum

from hecopipe.core.errors import InputError, LimitError

DEFAULT_MINUTES, MAX_MINUTES = 15.0, 1440.0
MAX_WRONG_GUESSES = 5
LABEL_LENGTH, _SECRET_LENGTH = 3, 6
_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's base 32
_LOOKALIKES = str.maketrans("OIL", "011")
_MAX_OPEN, _MAX_REMEMBERED = 16, 64
# An exchange that is broken off tests no guess, but it costs time and can be timed.
_SPARE_EXCHANGES = 32


class Verdict(IntEnum):
    """What a cluster says to a device that tries to pair."""

    ACCEPTED = 0
    UNKNOWN = 1
    EXPIRED = 2
    USED = 3
    ENDED = 4
    WRONG = 5
    REFUSED = 6


@dataclass(frozen=True)
class JoinCode:
    label: str  # it is sent in the clear, so that no other cluster counts a wrong guess
    secret: str = field(repr=False)

    @classmethod
    def new(cls) -> JoinCode:
        return cls.parse(
            "".join(secrets.choice(_ALPHABET) for _ in range(LABEL_LENGTH + _SECRET_LENGTH))
        )

    @classmethod
    def parse(cls, text: str) -> JoinCode:
        plain = re.sub(r"[\W_]", "", text[:100]).upper().translate(_LOOKALIKES)
        if not re.fullmatch(f"[{_ALPHABET}]{{{LABEL_LENGTH + _SECRET_LENGTH}}}", plain):
            raise InputError(
                "that is not a join code: one has nine letters and digits, as K7Q-4M2-XP9"
            )
        return cls(plain[:LABEL_LENGTH], plain[LABEL_LENGTH:])

    def __str__(self) -> str:
        return f"{self.label}-{self.secret[:3]}-{self.secret[3:]}"


@dataclass
class Invitation:
    code: JoinCode
    devices: int
    ends_at: float
    admitted: set[str] = field(default_factory=set)  # by fingerprint
    wrong_guesses: int = 0
    exchanges: int = 0
    is_withdrawn: bool = False

    def verdict(self) -> Verdict:
        """Return whether a guess may be tested. A used code may, for a device that tries again."""
        is_worn = self.exchanges > self.devices + _SPARE_EXCHANGES
        if self.is_withdrawn or is_worn or self.wrong_guesses >= MAX_WRONG_GUESSES:
            return Verdict.ENDED
        return Verdict.EXPIRED if _now() > self.ends_at else Verdict.ACCEPTED

    def has_room_for(self, fingerprint: str) -> bool:
        return fingerprint in self.admitted or len(self.admitted) < self.devices


class Invitations:
    """A cluster's codes. They are never stored, so a restart ends them."""

    def __init__(self) -> None:
        self._by_label: dict[str, Invitation] = {}

    def add(self, devices: int, seconds: float) -> JoinCode:
        if not (devices >= 1 and 0 < seconds <= 60 * MAX_MINUTES):
            raise InputError(
                f"a code is for 1 device or more, and up to {MAX_MINUTES:,.0f} minutes"
            )
        known = list(self._by_label.values())
        is_open = [each.verdict() is Verdict.ACCEPTED and each.has_room_for("") for each in known]
        if sum(is_open) >= _MAX_OPEN:
            raise LimitError(f"{_MAX_OPEN} codes are open already: use one, or let it expire")
        if len(known) >= _MAX_REMEMBERED:
            del self._by_label[known[is_open.index(False)].code.label]
        while (code := JoinCode.new()).label in self._by_label:
            pass
        self._by_label[code.label] = Invitation(code, devices, _now() + seconds)
        return code

    def find(self, label: str) -> Invitation | None:
        return self._by_label.get(label)

    def withdraw_all(self) -> None:
        for invitation in self._by_label.values():
            invitation.is_withdrawn = True


def _now() -> float:
    """Read a clock that nobody sets, and that runs on while a laptop sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
