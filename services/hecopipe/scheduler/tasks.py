"""Running coroutines together without leaving any behind. Python 3.10 has no TaskGroup."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """As gather, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def unless(work: Awaitable[T], *guards: Awaitable[Any]) -> T:
    """The result of `work`, unless one of the guards, which only ever raise, ends first."""
    main = asyncio.ensure_future(work)
    tasks = [main, *map(asyncio.ensure_future, guards)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for error in [task.exception() for task in tasks if task in done]:
        if error:
            raise error
    return main.result()
