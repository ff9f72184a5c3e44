"""A flow's payloads, coded and decoded in order."""

import contextlib
import functools
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.codec import Rotator, Unrotator, decode, encode, noise_variance
from hecopipe.codec.payload import Encoding, PayloadError, write_header
from hecopipe.codec.rotation import Rotation

COLUMNS = 128


def tensors(count, seed=0, rank=6, rows=256):
    """Rows that lie near the same few directions."""
    chance = torch.Generator().manual_seed(seed)
    directions = torch.randn(rank, COLUMNS, generator=chance)
    for _ in range(count):
        mix = torch.randn(rows, rank, generator=chance)
        yield mix @ directions + 0.2 * torch.randn(rows, COLUMNS, generator=chance)


class Flow:
    def __init__(self, dither_seed=None, bits=3.5):
        self.rotator, self.unrotator = Rotator(), Unrotator()
        self.options = {"bits": bits, "dither_seed": dither_seed}

    def carry(self, tensor):
        """The size as a share of what it is without rotation, and the noise over its bound."""
        payload = encode(tensor, "adaptive", rotator=self.rotator, **self.options)
        plain = encode(tensor, "adaptive", **self.options)
        self.arrived = decode(payload, unrotator=self.unrotator)
        noise = float((self.arrived - tensor).square().mean())
        return len(payload) / len(plain), noise / noise_variance(plain)


@given(st.integers(1, 16), st.floats(0, 3), st.integers(0, 100))
def test_any_reflectors_make_a_rotation(rank, size, seed):
    reflectors = size * torch.randn(64, rank, generator=torch.Generator().manual_seed(seed))
    rotation, rotated = Rotation(reflectors, 0), torch.eye(64)
    rotation.rotate(rotated)
    torch.testing.assert_close(rotated @ rotated.T, torch.eye(64), atol=1e-4, rtol=0)
    rotation.rotate_back(rotated)
    torch.testing.assert_close(rotated, torch.eye(64), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dither_seed", [None, 1])
def test_it_saves_bytes_at_the_same_noise_and_follows_a_change(dither_seed):
    flow = Flow(dither_seed)
    for seed in (0, 1):
        sizes, noises = zip(*map(flow.carry, tensors(24, seed)), strict=True)
        assert sizes[-1] < 0.45
        assert max(sizes) < 1.15
        assert max(noises) < 1.05


def test_white_noise_is_left_as_it_is():
    flow, chance = Flow(), torch.Generator().manual_seed(0)
    assert {flow.carry(torch.randn(256, COLUMNS, generator=chance))[0] for _ in range(6)} == {1}


def test_rotated_gradients_are_unbiased_and_a_zero_stays_zero():
    flow, (*earlier, tensor) = Flow(0, bits=1.5), tensors(4, rows=128)
    for each in earlier:
        flow.carry(each)
    tensor[100:], trials = 0, []
    for seed in range(200):
        flow.options["dither_seed"] = seed
        assert flow.carry(tensor)[0] < 0.9
        trials.append(flow.arrived)
    assert not torch.stack(trials)[:, 100:].any()
    assert (sum(trials) / len(trials) - tensor).std() < 0.1 * (trials[0] - tensor).std()


def test_odd_tensors_may_come_between_the_others():
    flow, (*earlier, usual) = Flow(), tensors(4)
    wild = usual.clone()
    wild[0, 3] = 24000
    for tensor in (*earlier, wild, usual[:3], usual[:, :50], 1e20 * usual, 1e-20 * usual):
        flow.carry(tensor)
        assert (flow.arrived - tensor).abs().mean() < 0.3 * tensor.abs().mean()
    for _ in range(20):
        flow.carry(torch.zeros(256, COLUMNS))
    assert not flow.arrived.any()
    assert flow.carry(usual)[1] < 1.05


@functools.cache
def payloads():
    rotator = Rotator()
    return [encode(each, "adaptive", bits=3, rotator=rotator) for each in tensors(3)]


def test_a_payload_out_of_its_order_is_refused():
    with pytest.raises(PayloadError, match="earlier one of its flow"):
        decode(payloads()[2])


def test_a_rotation_too_large_to_hold_is_refused():
    columns = 1 << 22
    head = write_header(Encoding.DITHERED, (1, columns)) + struct.pack("<fQB", 1, 0, 0)
    with pytest.raises(PayloadError, match="rank 256"):
        decode(head + struct.pack("<HBB", 256, 0, 1))


@given(st.integers(0, 1200), st.integers(0, 255))
def test_a_changed_byte_of_a_rotation_raises_only_our_error(place, value):
    payload = bytearray(payloads()[1])
    payload[place] = value
    with contextlib.suppress(PayloadError):
        assert decode(bytes(payload), max_values=100_000).numel() <= 100_000
