import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.core.errors import InputError
from hecopipe.data.batches import Partitioning, steps_for_epochs, training_batch
from hecopipe.data.reading import Reading
from hecopipe.data.rows import PackedRows
from hecopipe.schema.spec import DataSpec

TEXT = "Grüße, 世界\n\n  second  line\n"


def read_text(path, name):
    return [piece for document in Reading(path, name, DataSpec()) for piece in document.pieces]


def read(tmp_path, raw):
    (tmp_path / "f").write_bytes(raw)
    return "".join(read_text(tmp_path / "f", "notes.txt"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("repeats", [1, 30_000])
def test_text_reads_the_same_however_it_was_saved(tmp_path, line_end, encoding, repeats):
    text = TEXT * repeats
    assert read(tmp_path, text.replace("\n", line_end).encode(encoding)) == text


def test_a_file_without_spaces_is_still_read_in_pieces(tmp_path):
    (tmp_path / "f").write_text("界" * 500_000)
    pieces = list(read_text(tmp_path / "f", "f"))
    assert len(pieces) > 1
    assert "".join(pieces) == "界" * 500_000


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "notes.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "notes.txt is empty"),
        (b"\xc3\xa9\r\ntwo\r\ncaf\xe9\r\n", "notes.txt, line 3: byte 0xe9"),
        ("línea\n".encode() + b"line\n" * 99_999 + b"\x81", "line 100001: byte 0x81"),
        (b"one\ntwo\0", "line 2: a NUL byte"),
        ("é cut é".encode()[:-1], "line 1: byte 0xc3"),
    ],
    ids=range(6),
)
def test_what_is_not_text_is_named(tmp_path, raw, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, raw)


@given(st.integers(2, 400), st.integers(1, 40))
def test_every_token_is_trained_on_or_held_out_exactly_once(count, seq_len):
    rows = PackedRows(np.arange(count, dtype=np.uint32), seq_len)
    if count <= seq_len + 1:
        with pytest.raises(InputError, match="too few"):
            rows.hold_out("f")
        return
    train, held_out = rows.hold_out("f")
    assert len(train) and len(held_out)
    both = [*train, *held_out]
    assert [token for row in both for token in row.targets] == list(range(1, count))
    assert all([token + 1 for token in row.inputs] == row.targets for row in both)


def test_the_order_is_a_function_of_seed_and_step():
    rows = PackedRows(np.arange(11, dtype=np.uint32), 1)

    def starts(seed, steps):
        return [[row.inputs[0] for row in training_batch(rows, 4, seed, step)] for step in steps]

    first, second = starts(0, [1, 2, 3]), starts(0, [4, 5, 6])
    assert steps_for_epochs(len(rows), 4, 2) == 6
    assert [len(batch) for batch in first] == [4, 4, 2]
    assert sorted(each for batch in first for each in batch) == list(range(10))
    assert second != first != starts(1, [1, 2, 3])
    assert starts(0, [5, 2]) == [second[1], first[1]]


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.integers(0, 9))
def test_partitions_are_fixed_and_together_make_the_batch(count, batch_size, partitions, seed):
    split, steps = Partitioning(count, batch_size, seed, partitions), -(-count // batch_size)
    for step in range(1, 2 * steps + 1):
        shares = [split.rows(partition, step) for partition in range(partitions)]
        whole = Partitioning(count, batch_size, seed).batch(step)
        assert sorted(row for share in shares for row in share) == sorted(whole)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        assert all(set(share) <= set(split.rows_until(p, step)) for p, share in enumerate(shares))
    held = [row for partition in range(partitions) for row in split.rows_until(partition, 999)]
    assert sorted(held) == list(range(count))
