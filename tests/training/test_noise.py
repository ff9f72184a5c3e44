"""What the guard is told, against what really happens to the model."""

import copy
import random

import pytest
import torch

from hecopipe.codec.flows import GradientDecoder, GradientEncoder
from hecopipe.data.rows import TokenSequence
from hecopipe.pipeline.messages import TiedGradient
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.flow_codec import Encoded
from hecopipe.training.noise import NoiseMeter
from hecopipe.training.updates import tied
from support.wired import WiredPipeline


def walks(seed, count):
    """Text that can be learnt only in part, as real text can: each token is one or two higher."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        tokens = [chance.randrange(64)]
        for _ in range(32):
            tokens.append((tokens[-1] + chance.choice((1, 2))) % 64)
        rows.append(TokenSequence(tokens[:-1], tokens[1:]))
    return rows


@pytest.mark.slow
def test_the_estimate_is_near_the_loss_that_rounding_activations_really_adds(tiny_gpt2):
    pipeline = WiredPipeline(tiny_gpt2, TrainSpec(full=True, lr=1e-2, compute="fp32"), [2, 2])
    pipeline.train([walks(step, 16) for step in range(120)])

    def loss_and_estimate(bits, sign=1):
        def restored(*arguments):
            decoded = decode(*arguments)
            return decoded - (1 - sign) * next(errors).view_as(decoded) if bits < 8 else decoded

        def recorded(*arguments):
            kept.append((encoded := encode(*arguments)).error)
            return encoded

        sender, receiver = (copy.deepcopy(each) for each in codecs)
        encode, decode, kept = sender.encode, receiver.decode_activations, []
        sender.encode, receiver.decode_activations, errors = recorded, restored, iter(kept)
        for stage, codec in zip(pipeline.stages.values(), (sender, receiver), strict=True):
            stage._codec, codec._settings.bits = codec, {Flow(0, False): bits, Flow(0, True): 8}
        loss = pipeline.run_step(walks(-1, 256), step=121, lr=0.0)
        coded = [each for report in pipeline.reports for each in report.coded]
        return loss, next(each.noise for each in coded if not each.backward)

    codecs = [stage._codec for stage in pipeline.stages.values()]
    (exact, nothing), (rounded, estimate) = loss_and_estimate(8), loss_and_estimate(1.5)
    # Predicted activations are a little smoother, which may help the loss at first order.
    added = (rounded + loss_and_estimate(1.5, sign=-1)[0]) / 2 - exact
    assert nothing < estimate / 100
    assert added > 0.002
    assert estimate / 2 < added < 2 * estimate


@pytest.mark.parametrize("bits", [1.5, 3, 6])
def test_a_gradients_noise_is_reported_as_it_is(bits):
    gradient = torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0))
    payload, meter = GradientEncoder().encode(gradient, bits, 1), NoiseMeter(256)
    meter.on_encoded(gradient, Pass(0, 0, True), Encoded(payload, bits))
    decoded = GradientDecoder(gradient.device).decode(payload)
    real = (decoded.values - gradient).square().sum() / gradient.square().sum()
    assert float(decoded.variances.mean()) == pytest.approx(float(real), rel=0.05)
    assert meter.coded[0].noise == pytest.approx(float(real), rel=0.05)


@pytest.mark.parametrize("used_rows", [0, 40])
def test_a_tied_gradient_keeps_each_rare_row_and_spends_nothing_on_unused_ones(used_rows):
    gradient = torch.zeros(500, 128)
    sizes = torch.logspace(0, -8, used_rows).unsqueeze(1)
    gradient[:used_rows] = sizes * torch.randn(
        used_rows, 128, generator=torch.Generator().manual_seed(0)
    )
    here, there = (torch.nn.Parameter(torch.zeros(500, 128)) for _ in range(2))
    here.grad, there.grad = gradient.clone(), torch.zeros(500, 128)
    encoded = tied.share_gradient(here, TrainSpec(full=True), seed=1)
    tied.add_gradient(there, TiedGradient(0, "", *encoded))
    assert torch.equal(here.grad, there.grad)
    assert ((there.grad - gradient).norm(dim=1) <= 0.15 * gradient.norm(dim=1)).all()
    assert sum(map(len, encoded)) < 1200 + used_rows * 128 * 4.5 / 8
