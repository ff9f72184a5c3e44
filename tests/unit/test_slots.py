"""Sharing the KV cache among requests, and guessing tokens."""

import asyncio
from itertools import count

import pytest

from hecopipe.scheduler.serving.slots import SlotPool
from hecopipe.scheduler.serving.speculation import PromptLookup


async def finished(pool, tokens, adapter=0):
    slot = await pool.take(tokens, adapter, len(tokens))
    slot.tokens = list(tokens)
    pool.release(slot, keep=True)
    return slot.sequence


@pytest.mark.parametrize(
    ("can_crop", "adapter", "prompt", "cached"),
    [
        (True, 0, [1, 2, 3, 4, 5], 4),
        (True, 0, [1, 2, 3, 4], 3),
        (True, 0, [1, 2, 9], 2),
        (True, 0, [1, 9, 9], 0),
        (True, 1, [1, 2, 3, 4, 5], 0),
        (False, 0, [1, 2, 3, 4, 5], 4),
        (False, 0, [1, 2, 3, 9, 5], 0),
    ],
)
async def test_a_prompt_takes_over_a_cache_that_is_mostly_its_prefix(
    can_crop, adapter, prompt, cached
):
    pool = SlotPool(100, count(), lambda _: None, can_crop=can_crop)
    await finished(pool, [1, 2, 3, 4])
    assert (await pool.take(prompt, adapter, 10)).tokens == prompt[:cached]


async def test_prefixes_make_way_and_requests_wait_in_line():
    pool = SlotPool(10, count(), (freed := []).append, can_crop=True)
    old, new = await finished(pool, [1] * 3), await finished(pool, [2] * 3)
    running = await pool.take([3], 0, 6)
    assert freed == [old]
    large, small = (asyncio.create_task(pool.take([4], 0, room)) for room in (8, 1))
    await asyncio.sleep(0)
    assert not (large.done() or small.done())
    assert pool.grow(running, 10)
    assert not pool.grow(running, 11)
    pool.release(running, keep=False)
    await asyncio.gather(large, small)
    assert (freed, pool.active) == ([old, new, running.sequence], 2)


def test_drafts_follow_the_last_match_and_grow_while_they_are_right():
    lookup, text = PromptLookup(), list(range(30))
    assert not lookup.draft(text, 20)
    assert lookup.draft([*text, 4, 5, 6], 20) == [7, 8, 9]
    lookup.on_checked(3, 3)
    assert lookup.draft([*text, *range(4, 11)], 5) == [11, 12, 13, 14, 15]
    lookup.on_checked(5, 0)
    assert lookup.draft([*text, *range(4, 12)], 20) == [12]
