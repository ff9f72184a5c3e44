"""Telling a job's watchers when a link has trouble, and when that is over."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from hecopipe.status import LinkStats

_POLL_S = 0.5


async def watch_links(
    links_by_sender: Callable[[], Mapping[str, Sequence[LinkStats]]], note: Callable[[str], None]
) -> NoReturn:
    known: dict[tuple[str, str], str] = {}
    while True:
        await asyncio.sleep(_POLL_S)
        for sender, links in links_by_sender().items():
            for link in links:
                if known.get((sender, link.peer), "") != link.trouble:
                    known[sender, link.peer] = link.trouble
                    news = link.trouble or f"working again, on {link.carrier}"
                    note(f"link {sender} > {link.peer}: {news}")
