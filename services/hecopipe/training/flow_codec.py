"""Compression of a node's activations and gradients, with codec state kept for each flow."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch

from hecopipe import codec
from hecopipe.codec.flows import (
    ActivationDecoder,
    ActivationEncoder,
    GradientDecoder,
    GradientEncoder,
    NoisyGradient,
)
from hecopipe.codec.prediction import Tokens
from hecopipe.core.seeds import derive_seed
from hecopipe.pipeline.flows import CodecSettings
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.spec import MAX_BITS, UNCODED_BITS, TrainSpec


class Encoded(NamedTuple):
    payload: bytes
    bits: float  # the precision
    error: torch.Tensor | None = None  # of activations below the highest precision


class FlowCodec:
    """Codes tensors for the pass that takes them. Use it on one thread, in each flow's order."""

    def __init__(
        self, spec: TrainSpec, device: torch.device, staleness: int, settings: CodecSettings
    ) -> None:
        self._spec, self._device, self._settings = spec, device, settings
        self._staleness = staleness
        # All by cut.
        self._activation_encoders = defaultdict[int, ActivationEncoder](ActivationEncoder)
        self._activation_decoders = defaultdict[int, ActivationDecoder](
            lambda: ActivationDecoder(device)
        )
        self._gradient_encoders = defaultdict[int, GradientEncoder](GradientEncoder)
        self._gradient_decoders = defaultdict[int, GradientDecoder](lambda: GradientDecoder(device))

    def encode(self, tensor: torch.Tensor, to: Pass, tokens: Tokens, step: int) -> Encoded:
        spec, flow = self._spec, to.inflow
        seed = derive_seed(spec.seed, "dither", step, to.segment, to.microbatch)
        bits = self._settings.bits.get(flow) or spec.target_bits(backward=flow.backward)
        # At the highest precision the link is fast, so the flow's history is not worth its time.
        if spec.codec != "adaptive" or bits >= MAX_BITS:
            name = "bf16" if spec.adapts and bits == UNCODED_BITS else spec.codec
            dither_seed = seed if flow.backward else None
            return Encoded(codec.encode(tensor, name, bits=bits, dither_seed=dither_seed), bits)
        light = self._settings.is_light
        if flow.backward:
            payload = self._gradient_encoders[flow.cut].encode(tensor, bits, seed, light=light)
            return Encoded(payload, bits)
        encoder = self._activation_encoders[flow.cut]
        # Only from steps that have surely ended, so that the result does not depend on timing.
        encoder.sensitivity.learn_before(step - self._staleness)
        payload, error = encoder.encode(tensor, tokens, bits, light=light)
        return Encoded(payload, bits, error)

    def encode_for_evaluation(self, tensor: torch.Tensor) -> bytes:
        """Encode at high precision, so that the codec moves held-out loss by about 1e-4 nats."""
        name = self._spec.codec
        return codec.encode(tensor, name if name == "fp32" else "adaptive", bits=MAX_BITS)

    def decode_activations(self, payload: bytes, to: Pass, tokens: Tokens) -> torch.Tensor:
        return self._activation_decoders[to.inflow.cut].decode(payload, tokens)

    def decode_gradient(self, payload: bytes, to: Pass, step: int) -> NoisyGradient:
        decoded = self._gradient_decoders[to.inflow.cut].decode(payload)
        if encoder := self._activation_encoders.get(to.inflow.cut):
            encoder.sensitivity.offer(decoded.values, step)
        return decoded
