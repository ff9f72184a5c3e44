"""The NumPy code that a Mac uses must agree with the library that its Linux peers use."""

import random

from hypothesis import given
from hypothesis import strategies as st

from hecopipe.harq import cauchy, fec
from hecopipe.harq.packets import BLOCK_SYMBOLS, MAX_REPAIR_SYMBOLS, SYMBOL_BYTES


@given(st.integers(2, BLOCK_SYMBOLS), st.integers(1, MAX_REPAIR_SYMBOLS), st.integers(0, 999))
def test_it_makes_the_librarys_symbols_and_decodes_from_any_of_them(sources, repairs, seed):
    chance = random.Random(seed)
    block = chance.randbytes(sources * SYMBOL_BYTES)
    repair = fec.repair_symbols(block, repairs)[:repairs]
    assert cauchy.encode(block, sources, repairs) == repair
    symbols = [block[at : at + SYMBOL_BYTES] for at in range(0, len(block), SYMBOL_BYTES)] + repair
    arrived = {*chance.sample(range(1, len(symbols)), sources), len(symbols) - 1}
    assert cauchy.decode({index: symbols[index] for index in arrived}, sources) == block
