"""Measuring the time that the codec takes on this device."""

from __future__ import annotations

import time
from typing import NamedTuple

import torch

from hecopipe.codec.prediction import Tokens
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.flow_codec import FlowCodec

_FEW_TOKENS, _MANY_TOKENS = 16, 128


class CodingCost(NamedTuple):
    """The seconds to encode or to decode a tensor, as a mean over activations and gradients."""

    coding_s: float  # for each token
    coding_call_s: float  # whatever its size


def measure_coding(width: int, spec: TrainSpec, device: torch.device) -> CodingCost:
    def seconds(count: int) -> float:
        codec, generator = (
            FlowCodec(spec, device, 0, CodecSettings()),
            torch.Generator().manual_seed(0),
        )
        tensor = torch.randn(1, count, width, generator=generator).to(device)
        tokens = Tokens(torch.arange(count).unsqueeze(0).numpy())
        forward, backward, started = Pass(1, 0, False), Pass(0, 0, True), time.perf_counter()
        codec.decode_activations(codec.encode(tensor, forward, tokens, 1).payload, forward, tokens)
        payload = codec.encode(tensor, backward, tokens, 1).payload
        codec.decode_gradient(payload, backward, 1).values[0, 0, 0].item()  # waits for a GPU
        return (time.perf_counter() - started) / 4

    few_s, many_s = (min(seconds(n) for _ in range(2)) for n in (_FEW_TOKENS, _MANY_TOKENS))
    token_s = max(0.0, many_s - few_s) / (_MANY_TOKENS - _FEW_TOKENS)
    return CodingCost(token_s, max(0.0, few_s - _FEW_TOKENS * token_s))
