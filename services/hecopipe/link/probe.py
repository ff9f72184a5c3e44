"""Measuring a link before there is traffic on it."""

from __future__ import annotations

import asyncio
import os
import time

from hecopipe.harq.outgoing import Priority
from hecopipe.link.link import Link, LinkError
from hecopipe.pipeline.messages import TensorMessage
from hecopipe.rpc.envelope import encode_envelope
from hecopipe.schema.plan import PathSpeed

_NO_PLAN = 0
_FIRST_BYTES, _MAX_BYTES = 16 << 10, 1 << 20
_LONG_ENOUGH_S = 0.15
_TIMEOUT_S = 8.0
USELESS = PathSpeed(_FIRST_BYTES * 8e-6 / _TIMEOUT_S, _TIMEOUT_S)


async def probe(link: Link) -> PathSpeed:
    """Measure a link's rate and RTT. Return USELESS if it fails, as a plan may not need it."""
    try:
        return await asyncio.wait_for(_time_messages(link), _TIMEOUT_S)
    except (asyncio.TimeoutError, LinkError):
        return USELESS


def send_filler(link: Link, size: int) -> asyncio.Future[None]:
    """Send `size` random bytes in a message of no plan, which the receiver drops."""
    filler = TensorMessage(0, 0, 0, False, os.urandom(size))
    return link.send(encode_envelope(_NO_PLAN, filler), Priority.ACTIVATION)


async def _time_messages(link: Link) -> PathSpeed:
    """Send ever larger messages, until one takes long enough to time."""
    for _ in range(2):  # the first pays for connecting
        await send_filler(link, 0)
    size = _FIRST_BYTES
    while True:
        start = time.monotonic()
        await send_filler(link, size)
        took_s = time.monotonic() - start
        on_air_s = max(took_s - link.empty_rtt_s, took_s / 8)
        if on_air_s > _LONG_ENOUGH_S or size >= _MAX_BYTES:
            return PathSpeed(size * 8e-6 / on_air_s, link.empty_rtt_s)
        size *= 4 if on_air_s < _LONG_ENOUGH_S / 4 and 4 * size <= _MAX_BYTES else 2
