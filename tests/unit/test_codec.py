import contextlib
import struct

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hecopipe.codec import decode, encode, entropy
from hecopipe.codec.payload import Encoding, PayloadError, Reader, write_header

CODECS = ["adaptive", "fp32", "bf16", "int8"]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def bits_per_value(payload, tensor):
    return 8 * len(payload) / tensor.numel()


def test_fp32_is_exact_for_any_layout():
    tensor = noise(3, 5, 7).transpose(0, 2)
    assert torch.equal(decode(encode(tensor, "fp32")), tensor)


def test_bf16_is_torchs_rounding():
    tensor = noise(4, 9)
    assert torch.equal(decode(encode(tensor, "bf16")), tensor.bfloat16().float())


def test_int8_scales_each_token_alone():
    tensor = noise(4, 64) * torch.tensor([[1e-3], [1.0], [1e3], [0.0]])
    error = (decode(encode(tensor, "int8")) - tensor).abs().amax(dim=1)
    assert (error <= tensor.abs().amax(dim=1) / 253).all()


@pytest.mark.parametrize("dither_seed", [None, 1])
@pytest.mark.parametrize("bits", [0.7, 1.3, 2.0, 2.75, 3.6, 5.0, 8.0])
def test_the_rate_follows_its_target(bits, dither_seed):
    tensor = noise(256, 256) * noise(256, 1, seed=1).mul(0.5).exp()
    payload = encode(tensor, "adaptive", bits=bits, dither_seed=dither_seed)
    assert bits_per_value(payload, tensor) == pytest.approx(bits, rel=0.04, abs=0.06)


@pytest.mark.parametrize("dither_seed", [None, 1])
@pytest.mark.parametrize("codec", CODECS)
def test_a_device_and_the_cpu_read_each_others_payloads(codec, dither_seed, device):
    mixing, cpu = noise(8, 64), torch.device("cpu")
    for source, target in ((device, cpu), (cpu, device)):
        for seed in range(3):
            tensor = noise(256, 8, seed=seed) @ mixing + 0.1 * noise(256, 64, seed=seed)
            payload = encode(tensor.to(source), codec, bits=6, dither_seed=dither_seed)
            decoded = decode(payload, target)
            assert decoded.device.type == target.type
            assert (decoded.cpu() - tensor).norm() < 0.03 * tensor.norm()


def test_outliers_and_channel_offsets_cost_no_accuracy():
    plain = noise(256, 256)
    wild = plain + 100 * noise(1, 256, seed=1)
    wild[0, :3] = torch.tensor([3000.0, -24000.0, 800.0])
    errors = [(decode(encode(x, "adaptive", bits=3.5)) - x).abs().max() for x in (plain, wild)]
    assert errors[1] < 1.1 * errors[0] < 0.25


def test_gradient_rounding_is_unbiased_where_nearest_is_not():
    tensor = noise(32, 128)
    tensor[16:] *= 0.01  # far below one step
    trials = [decode(encode(tensor, "adaptive", bits=1.5, dither_seed=s)) for s in range(600)]
    mean, nearest = torch.stack(trials).mean(dim=0), decode(encode(tensor, "adaptive", bits=1.5))

    def slope(estimate, rows):
        return float((estimate[rows] * tensor[rows]).sum() / tensor[rows].square().sum())

    assert slope(mean, slice(16)) == pytest.approx(1, abs=0.005)
    assert slope(mean, slice(16, None)) == pytest.approx(1, abs=0.05)
    assert abs(slope(nearest, slice(16, None))) < 0.5
    assert (mean - tensor).std() < 0.1 * (trials[0] - tensor).std()


def test_tokens_without_a_gradient_get_no_noise():
    tensor = noise(8, 64)
    tensor[5:] = 0
    assert not decode(encode(tensor, "adaptive", bits=2, dither_seed=3))[5:].any()


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_values_that_are_not_finite_arrive(name, bad):
    tensor = noise(16, 16)
    tensor[3, 3] = bad
    assert not decode(encode(tensor, name)).isfinite()[3, 3]


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=12),
        elements=st.floats(-(2.0**120), 2.0**120, width=32),
    ),
    st.sampled_from(CODECS),
    st.sampled_from([None, 5]),
    st.floats(0.5, 8),
)
def test_any_tensor_comes_back_finite_and_in_shape(values, name, dither_seed, bits):
    tensor = torch.from_numpy(values)
    result = decode(encode(tensor, name, bits=bits, dither_seed=dither_seed))
    assert result.shape == tensor.shape
    assert result.isfinite().all()


@given(
    st.sampled_from([1, 6, 100, 130, 2**30]).flatmap(
        lambda most: st.lists(st.integers(-most, most) | st.just(0), max_size=200)
    )
)
@example([127, 128, -128, -129, 126, 255, 256, *range(50)])
@example([0] * 99 + [-1, 1, 300, -(2**24)])
def test_integers_are_coded_exactly(values):
    floats = np.array(values, np.float32)
    payload = entropy.write_integers(floats)
    assert entropy.read_integers(Reader(payload), len(values)).tolist() == floats.tolist()


@pytest.mark.parametrize("name", CODECS)
def test_a_payload_of_the_wrong_length_is_refused(name):
    payload = encode(noise(9, 11), name, dither_seed=1)
    for length in range(len(payload)):
        with pytest.raises(PayloadError):
            decode(payload[:length])
    with pytest.raises(PayloadError, match="left over"):
        decode(payload + b"\0")


@given(st.sampled_from(CODECS), st.sampled_from([None, 1]), st.integers(0), st.integers(0, 255))
def test_a_changed_byte_raises_only_our_error(name, dither_seed, place, value):
    payload = bytearray(encode(noise(9, 11), name, bits=3, dither_seed=dither_seed))
    payload[place % len(payload)] = value
    with contextlib.suppress(PayloadError):
        assert decode(bytes(payload), max_values=10_000).numel() <= 10_000


def test_sizes_are_checked_before_anything_is_allocated():
    with pytest.raises(PayloadError, match="more than"):
        decode(write_header(Encoding.CENTRED, (2**31, 2**31)))
    bomb = zstandard.compress(bytes(50_000_000))
    body = struct.pack("<fBI", 1.0, 8, len(bomb)) + bomb
    with pytest.raises(PayloadError, match="does not hold"):
        decode(write_header(Encoding.CENTRED, (4, 4)) + body)
