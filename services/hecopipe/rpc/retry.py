"""How long to go on calling a service whose connection keeps breaking."""

from __future__ import annotations

import time

import grpc

PAUSE_S = 0.25
# A call that ran this long before it broke had reached the service.
_WAS_CONNECTED_S = 25.0


def is_broken(error: grpc.RpcError) -> bool:
    """Return whether the connection failed, as opposed to the service answering an error."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def is_unanswered(error: grpc.RpcError) -> bool:
    """Return whether the connection failed or the call timed out."""
    return is_broken(error) or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


class RetryBudget:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._broken_at: float | None = None
        self._tried_at = time.monotonic()

    @property
    def broken_s(self) -> float:
        return 0.0 if self._broken_at is None else time.monotonic() - self._broken_at

    def on_answer(self) -> None:
        self._broken_at = None

    def allows_another_try(self) -> bool:
        now = time.monotonic()
        if self._broken_at is None or now - self._tried_at > _WAS_CONNECTED_S:
            self._broken_at = now
        self._tried_at = now
        return now - self._broken_at <= self._seconds
