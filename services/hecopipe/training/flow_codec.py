"""Compression of a node's activations and gradients, with codec state kept for each flow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch

from hecopipe import codec
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import MAX_BITS, UNCODED_BITS, TrainSpec


class FlowCodec:
    def __init__(
        self, spec: TrainSpec, device: torch.device, advised_bits: Mapping[Flow, float]
    ) -> None:
        """Another thread may change `advised_bits` at any time."""
        self._spec, self._device, self._advised_bits = spec, device, advised_bits
        self._rotators: dict[Flow, codec.Rotator] = defaultdict(codec.Rotator)
        self._unrotators: dict[Flow, codec.Unrotator] = defaultdict(codec.Unrotator)

    def encode(self, tensor: torch.Tensor, flow: Flow, seed: int) -> tuple[bytes, float]:
        """Return the tensor's payload, and its precision in bits."""
        bits = self._advised_bits.get(flow) or self._spec.target_bits(backward=flow.backward)
        payload = codec.encode(
            tensor,
            "bf16" if self._spec.adapts and bits == UNCODED_BITS else self._spec.codec,
            bits=bits,
            dither_seed=seed if flow.backward else None,
            # At the highest precision the link is fast, so rotating is not worth its time.
            rotator=self._rotators[flow] if bits < MAX_BITS else None,
        )
        return payload, bits

    def encode_for_evaluation(self, tensor: torch.Tensor) -> bytes:
        """Encode at high precision, so that the codec moves held-out loss by about 1e-4 nats."""
        name = self._spec.codec
        return codec.encode(tensor, name if name == "fp32" else "adaptive", bits=MAX_BITS)

    def decode(self, payload: bytes, flow: Flow) -> torch.Tensor:
        return codec.decode(payload, self._device, unrotator=self._unrotators[flow])
