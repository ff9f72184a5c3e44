"""The default length and rate, and whether a loss may be called held-out."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.data.overlap import count_seen
from hecopipe.data.recipe import Recipe, choose_recipe
from hecopipe.data.rows import PackedRows, TokenSequence, hold_out_evenly
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import loss_name


def recipe(rows, tokens=20, has_dialogues=True, width=576, **options):
    size = {"rows": rows, "taught_tokens": rows * tokens, "has_dialogues": has_dialogues}
    return choose_recipe(TrainSpec(**options), width=width, **size)


@given(st.integers(1, 1000), st.integers(1, 64), st.booleans())
def test_a_small_file_is_taught_whole_and_many_times(rows, batch_size, has_dialogues):
    chosen = recipe(rows, has_dialogues=has_dialogues, batch_size=batch_size)
    assert not chosen.holds_out
    assert chosen.epochs >= 10 and chosen.epochs * math.ceil(rows / batch_size) >= 40
    assert chosen.rate_factor > 1


@pytest.mark.parametrize(("rows", "tokens"), [(2000, 5), (10**7, 5), (300, 500)])
def test_a_large_file_gets_one_pass_at_the_usual_rate(rows, tokens):
    assert recipe(rows, tokens) == Recipe(
        holds_out=True, epochs=1, rate_factor=1, trains_experts=True
    )


def test_there_is_no_cliff_between_them_and_a_wide_model_gets_a_lower_rate():
    epochs = [recipe(rows).epochs for rows in range(1000, 2001, 100)]
    assert epochs == sorted(epochs, reverse=True) and epochs[1] > epochs[0] / 2
    assert 1 < recipe(30, width=4096).rate_factor < recipe(30).rate_factor


@pytest.mark.parametrize("length", [{"steps": 3}, {"epochs": 2}])
def test_a_given_length_keeps_the_usual_rate(length):
    assert recipe(30, **length) == Recipe(holds_out=False, trains_experts=True)
    assert (
        recipe(30, has_dialogues=False, **length)
        == recipe(5000, **length)
        == Recipe(trains_experts=True)
    )


@given(st.integers(0, 200), st.sampled_from([8, 100]))
def test_text_is_found_in_the_trained_text_wherever_its_rows_are_cut(offset, seq_len):
    tokens = np.random.default_rng(0).integers(50_000, size=2000, dtype=np.uint32)
    trained = PackedRows(tokens[:1000], seq_len)
    inside, outside = (PackedRows(tokens[at:][:703], seq_len) for at in (offset, 1000 + offset))
    assert count_seen(inside, trained) == len(inside)
    assert count_seen(outside, trained) == 0


def test_a_repeated_record_is_not_called_held_out():
    rows = [TokenSequence([1, index % 30], [-1, 2]) for index in range(40)]
    train, held_out = hold_out_evenly(rows, 2, "d", np.ones(40, np.intp))
    assert (
        loss_name(len(held_out), count_seen(held_out, train)) == "loss on 2 rows (1 of them taught)"
    )
    assert (loss_name(2, 0), loss_name(2, 2)) == ("held-out loss", "loss on taught rows")


def test_the_rows_of_one_chat_are_held_out_together():
    rows = [TokenSequence([index // 3], [index]) for index in range(120)]
    train, held_out = hold_out_evenly(rows, 1, "d", np.full(40, 3))
    chats = [{each[i].inputs[0] for i in range(len(each))} for each in (train, held_out)]
    assert (len(chats[0]), len(chats[1]), len(held_out)) == (38, 2, 6)
