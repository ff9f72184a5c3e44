"""A flow's payloads, coded and decoded in order."""

import contextlib
import functools
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.codec import contexts, decode, encode, noise_variance
from hecopipe.codec.flows import (
    ActivationDecoder,
    ActivationEncoder,
    GradientDecoder,
    GradientEncoder,
)
from hecopipe.codec.payload import Encoding, PayloadError, Reader, write_header
from hecopipe.codec.prediction import Tokens
from hecopipe.codec.rotation import Rotation

COLUMNS, CPU = 128, torch.device("cpu")
DEAD_ZONE_NOISE = 1 + 12 * 0.1**2  # the error is uniform over one step, but 0.1 off centre


def tensors(count, seed=0, rank=6, rows=256):
    """Rows that lie near the same few directions."""
    chance = torch.Generator().manual_seed(seed)
    directions = torch.randn(rank, COLUMNS, generator=chance)
    for _ in range(count):
        mix = torch.randn(rows, rank, generator=chance)
        yield mix @ directions + 0.2 * torch.randn(rows, COLUMNS, generator=chance)


class Flow:
    """Activations, or with a seed gradients. Unless tokens are given, each row has a new one."""

    def __init__(self, dither_seed=None, bits=3.5, target=CPU):
        self.seed, self.bits, self.payloads, self._ids = dither_seed, bits, [], 0
        self.encoder = ActivationEncoder() if dither_seed is None else GradientEncoder()
        self.decoder = (ActivationDecoder if dither_seed is None else GradientDecoder)(target)

    def carry(self, tensor, ids=None, light=False):
        """The size as a share of the tensor's alone, and the noise over that one's bound."""
        if self.seed is None:
            self._ids += len(tensor)
            self.tokens = Tokens(self._ids + np.arange(len(tensor))[None] if ids is None else ids)
            payload, self.error = self.encoder.encode(tensor, self.tokens, self.bits, light=light)
            self.arrived = self.decoder.decode(payload, self.tokens)
        else:
            payload = self.encoder.encode(tensor, self.bits, self.seed, light=light)
            self.arrived = self.decoder.decode(payload).values
        self.payloads.append(payload)
        plain = encode(tensor, "adaptive", bits=self.bits, dither_seed=self.seed)
        noise = float((self.arrived.cpu() - tensor.cpu()).square().mean())
        return len(payload) / len(plain), noise / noise_variance(plain)

    def teach(self, gradient):
        self.encoder.sensitivity.offer(gradient, len(self.payloads))
        self.encoder.sensitivity.learn_before(len(self.payloads) + 1)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 16), st.floats(0, 3), st.integers(0, 100))
def test_any_reflectors_make_a_rotation(rank, size, seed):
    reflectors = size * torch.randn(64, rank, generator=torch.Generator().manual_seed(seed))
    rotation, rotated = Rotation(reflectors, 0), torch.eye(64)
    rotation.rotate(rotated)
    torch.testing.assert_close(rotated @ rotated.T, torch.eye(64), atol=1e-4, rtol=0)
    rotation.rotate_back(rotated)
    torch.testing.assert_close(rotated, torch.eye(64), atol=1e-4, rtol=0)


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("dither_seed", [None, 1])
def test_it_saves_bytes_at_the_same_noise_and_follows_a_change(dither_seed, light):
    flow = Flow(dither_seed)
    for seed in (0, 1):
        sizes, noises = zip(*(flow.carry(x, light=light) for x in tensors(24, seed)), strict=True)
        assert sizes[-1] < (0.55 if light else 0.45)
        assert max(sizes) < 1.15
        assert max(noises) < 1.05 * (DEAD_ZONE_NOISE if dither_seed is None else 1)


def test_white_noise_costs_what_it_does_alone():
    flow = Flow(0)
    sizes = [flow.carry(noise(256, COLUMNS, seed=seed))[0] for seed in range(6)]
    assert sizes == pytest.approx([1] * 6, abs=0.03)


def test_a_token_that_was_seen_costs_less_and_a_context_that_was_seen_next_to_nothing():
    flow, meanings, chance = Flow(), noise(50, COLUMNS), np.random.default_rng(0)
    texts = [chance.integers(50, size=(4, 64)) for _ in range(6)]
    rows = [
        meanings[t.ravel()] + 0.3 * noise(256, COLUMNS, seed=n + 1) for n, t in enumerate(texts)
    ]
    first, second = ([flow.carry(*each)[0] for each in zip(rows, texts, strict=True)] for _ in "12")
    assert first[0] > 0.9
    assert first[-1] < 0.6
    assert max(second) < 0.05
    assert (flow.arrived - rows[-1]).std() < 0.15


def test_coarsely_rounded_activations_arrive_at_their_full_strength():
    flow, tensor = Flow(bits=1.2), noise(255, COLUMNS)
    flow.carry(tensor)
    rounded = decode(encode(tensor, "adaptive", bits=0.8))
    strengths = [float((x * tensor).sum() / tensor.square().sum()) for x in (flow.arrived, rounded)]
    assert strengths[0] == pytest.approx(1, abs=1 / 64)  # half the spacing of the gains
    assert strengths[1] < 0.9


def test_noise_moves_away_from_where_the_gradients_are():
    sizes = torch.logspace(-0.5, 0.5, COLUMNS)
    gradients = [each * sizes for each in tensors(9, seed=1)]
    taught, plain = Flow(), Flow()
    for seed, gradient in enumerate(gradients[1:]):
        taught.teach(gradient)
        shares = [flow.carry(noise(256, COLUMNS, seed=seed))[0] for flow in (taught, plain)]
    harm = [float((flow.error @ gradients[0].T).square().mean()) for flow in (taught, plain)]
    more_bits = taught.bits * (shares[0] - shares[1])  # each would have quartered the harm anyway
    assert harm[0] < harm[1] / 4**more_bits / 4


@pytest.mark.parametrize("dither_seed", [None, 1])
def test_a_device_and_the_cpu_stay_in_step_while_their_tables_fill_and_overflow(
    dither_seed, device, monkeypatch
):
    monkeypatch.setattr("hecopipe.codec.prediction.predictor_rows", lambda _: 200)
    for source, target in ((device, CPU), (CPU, device)):
        flow, chance = Flow(dither_seed, 6, target), np.random.default_rng(0)
        for tensor, gradient in zip(tensors(12), tensors(12, seed=1), strict=True):
            flow.carry(tensor.to(source), chance.integers(300, size=(64, 4)), chance.random() < 0.3)
            assert flow.arrived.device.type == target.type
            assert (flow.arrived.cpu() - tensor).norm() < 0.03 * tensor.norm()
            if dither_seed is None:
                flow.teach(gradient.to(source))
                assert (flow.arrived.cpu() - tensor - flow.error.cpu()).abs().max() < 1e-4


@pytest.mark.parametrize("dither_seed", [None, 1])
def test_a_value_that_is_not_finite_arrives_and_spoils_no_later_tensor(dither_seed):
    flow, (*earlier, usual) = Flow(dither_seed), tensors(4)
    broken = usual.clone()
    broken[3, 3] = torch.inf
    for tensor in earlier:
        flow.carry(tensor)
    with pytest.raises(ZeroDivisionError):  # there is no rounding noise to compare with
        flow.carry(broken)
    assert torch.equal(flow.arrived, broken)
    assert flow.carry(usual)[1] < 1.2


@given(st.integers(1, 40), st.integers(1, 40), st.floats(-4, 24), st.booleans(), st.integers(0, 99))
def test_levels_are_coded_exactly(rows, columns, octave, is_dithered, seed):
    levels = (noise(rows, columns, seed=seed) ** 3 * 2**octave).clamp(-(2**26), 2**26).round()
    dither = noise(rows, columns, seed=seed + 1).numpy() % 1 - 0.5 if is_dithered else None
    reader = Reader(contexts.write_matrix(levels, dither))
    assert torch.equal(contexts.read_matrix(reader, rows, columns, CPU, dither), levels)
    reader.finish()


@pytest.mark.parametrize("is_dithered", [False, True])
def test_levels_of_every_size_cross_between_a_device_and_the_cpu(is_dithered, device):
    levels = (noise(90, 70) * 2 ** torch.linspace(-4, 22, 70)).round()
    dither = noise(90, 70, seed=1).numpy() % 1 - 0.5 if is_dithered else None
    for source, target in ((device, CPU), (CPU, device)):
        reader = Reader(contexts.write_matrix(levels.to(source), dither))
        assert torch.equal(contexts.read_matrix(reader, 90, 70, target, dither), levels.to(target))


@pytest.mark.parametrize("size", [0.2, 0.4, 1, 5])
def test_levels_cost_little_more_than_their_entropy_even_far_below_a_bit(size):
    levels = (size * noise(256, 256)).round()
    shares = levels.unique(return_counts=True)[1] / levels.numel()
    entropy = -(shares * shares.log2()).sum()
    assert 8 * len(contexts.write_matrix(levels)) / levels.numel() < 1.04 * entropy + 0.02


def test_rotated_gradients_are_unbiased_and_a_zero_stays_zero():
    flow, (*earlier, tensor) = Flow(0, bits=1.5), tensors(4, rows=128)
    for each in earlier:
        flow.carry(each)
    tensor[100:], trials = 0, []
    for seed in range(200):
        flow.seed = seed
        assert flow.carry(tensor)[0] < 0.9
        trials.append(flow.arrived)
    assert not torch.stack(trials)[:, 100:].any()
    assert (sum(trials) / len(trials) - tensor).std() < 0.1 * (trials[0] - tensor).std()


def test_odd_tensors_may_come_between_the_others():
    flow, (*earlier, usual) = Flow(0), tensors(4)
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
def sent(dither_seed):
    """A flow whose second payload brings a rotation, and for activations a weighting."""
    flow = Flow(dither_seed, 3)
    for tensor, gradient in zip(tensors(3), tensors(3, seed=1), strict=True):
        flow.carry(tensor)
        for _ in range(2 * (dither_seed is None)):
            flow.teach(gradient)
    return flow


def decode_first(payload, dither_seed):
    if dither_seed is None:
        return ActivationDecoder(CPU).decode(payload, sent(None).tokens)
    return GradientDecoder(CPU).decode(payload, max_values=100_000).values


@pytest.mark.parametrize("dither_seed", [None, 1])
def test_a_payload_out_of_its_order_is_refused(dither_seed):
    with pytest.raises(PayloadError, match="earlier one of its flow"):
        decode_first(sent(dither_seed).payloads[2], dither_seed)
    with pytest.raises(PayloadError, match="cannot be decoded alone"):
        decode(sent(dither_seed).payloads[0])


def test_a_rotation_too_large_to_hold_is_refused():
    head = write_header(Encoding.ROTATED, (1, 1 << 22)) + struct.pack("<fQB", 1, 0, 0)
    with pytest.raises(PayloadError, match="rank 256"):
        GradientDecoder(CPU).decode(head + struct.pack("<HBB", 256, 0, 1))


@given(st.sampled_from([None, 1]), st.integers(0, 1200) | st.integers(0), st.integers(0, 255))
def test_a_changed_byte_raises_only_our_error(dither_seed, place, value):
    payload = bytearray(sent(dither_seed).payloads[1])
    payload[place % len(payload)] = value
    with contextlib.suppress(PayloadError):
        assert decode_first(bytes(payload), dither_seed).numel() <= 100_000
