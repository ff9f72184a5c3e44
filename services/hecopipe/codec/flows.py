"""Coding a flow: the activations, or the gradients, that cross one cut, one tensor after another.

Both ends learn from the tensors so far, so payloads must be decoded in the order of their encoding.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch

from hecopipe.codec import api, uniform
from hecopipe.codec.contexts import read_matrix, write_matrix
from hecopipe.codec.gains import apply_gains, write_gains
from hecopipe.codec.payload import (
    MAX_VALUES,
    Encoding,
    PayloadError,
    Reader,
    read_header,
    write_header,
)
from hecopipe.codec.prediction import Keys, RowPredictor, Tokens
from hecopipe.codec.rotation import Rotation, Rotator, Unrotator
from hecopipe.codec.weighting import Weighting, WeightingLearner, read_weighting

# Rounding leans this far towards zero, which saves more bits than its noise costs.
_DEAD_ZONE = 0.1


class ActivationEncoder:
    """Sends what the receiver cannot predict, most precisely where the loss is sensitive."""

    def __init__(self) -> None:
        self.sensitivity, self._rotator = WeightingLearner(), Rotator()
        self._predictor: RowPredictor | None = None

    def encode(
        self, tensor: torch.Tensor, tokens: Tokens, bits: float
    ) -> tuple[bytes, torch.Tensor]:
        """Return the payload, and the error that each value will arrive with."""
        matrix = tensor.detach().float().flatten(0, -2)
        if (peak := api.quantizable_peak(matrix)) is None:
            return api.encode(tensor, "fp32"), torch.zeros_like(matrix)
        self._predictor = self._predictor or RowPredictor(matrix.shape[1], matrix.device)
        keys = Keys.of(tokens)
        (header, has_changed), predicted = self.sensitivity.header(), self._predictor.predict(keys)
        if has_changed:
            self._rotator.expect_change()
        scaled, weighting = matrix - predicted, self.sensitivity.weighting
        if weighting:
            weighting.apply(scaled)
        step = uniform.centred_step(matrix, max(peak, uniform.peak_of(scaled)), bits)[0]
        rotation, rotation_header = self._rotator.rotate(scaled.div_(step))
        levels = scaled.sub(scaled.sign(), alpha=_DEAD_ZONE).round_()
        gains = write_gains(scaled, levels, self._predictor.knows_contexts(keys))
        parts = struct.pack("<f", step), header, rotation_header, write_matrix(levels), gains
        apply_gains(levels, Reader(gains))
        decoded = _restored(levels, step, rotation, weighting, predicted)
        self._predictor.learn(keys, decoded)
        payload = write_header(Encoding.PREDICTED, tuple(tensor.shape)) + b"".join(parts)
        return payload, decoded.sub_(matrix)


class ActivationDecoder:
    def __init__(self, device: torch.device) -> None:
        self._unrotator, self._device = Unrotator(), device
        self._predictor: RowPredictor | None = None
        self._weighting: Weighting | None = None

    def decode(self, payload: bytes, tokens: Tokens) -> torch.Tensor:
        """Decode the flow's next payload, which may also be one that `encode` made."""
        reader, device = Reader(payload), self._device
        encoding, shape = read_header(reader, MAX_VALUES)
        if encoding != Encoding.PREDICTED:
            return api.decode(payload, device)
        (rows, columns), keys = api.as_matrix(shape), Keys.of(tokens)
        self._predictor = self._predictor or RowPredictor(columns, device)
        if (rows, columns) != (len(keys.tokens), self._predictor.columns):
            raise PayloadError(f"its shape {shape} is not that of its microbatch")
        step = uniform.read_step(reader)
        self._weighting = read_weighting(reader, self._weighting, columns, device)
        rotation = self._unrotator.read(reader, columns, device)
        apply_gains(levels := read_matrix(reader, rows, columns, device), reader)
        reader.finish()
        decoded = _restored(levels, step, rotation, self._weighting, self._predictor.predict(keys))
        self._predictor.learn(keys, decoded)
        return decoded.view(shape)


def _restored(
    levels: torch.Tensor,
    step: float,
    rotation: Rotation | None,
    weighting: Weighting | None,
    predicted: torch.Tensor,
) -> torch.Tensor:
    if rotation:
        rotation.rotate_back(levels)
    if weighting:
        weighting.undo(levels)
    return levels.mul_(step).add_(predicted)


class GradientEncoder:
    def __init__(self) -> None:
        self._rotator = Rotator()

    def encode(self, tensor: torch.Tensor, bits: float, seed: int) -> bytes:
        matrix = tensor.detach().float().flatten(0, -2)
        if (peak := api.quantizable_peak(matrix)) is None:
            return api.encode(tensor, "fp32")
        step = uniform.dithered_step(matrix, peak, bits)
        _, rotation_header = self._rotator.rotate(scaled := matrix / step)
        dither = uniform.Dither.for_rows(scaled, step, seed)
        parts = dither.header(), rotation_header, write_matrix(dither.round(scaled), dither.values)
        return write_header(Encoding.ROTATED, tuple(tensor.shape)) + b"".join(parts)


class NoisyGradient(NamedTuple):
    values: torch.Tensor
    variances: torch.Tensor | float = 0.0  # of the rounding noise in each row, if that is coarse


class GradientDecoder:
    def __init__(self, device: torch.device) -> None:
        self._unrotator, self._device = Unrotator(), device

    def decode(self, payload: bytes, max_values: int = MAX_VALUES) -> NoisyGradient:
        """Decode the flow's next payload, which may also be one that `encode` made."""
        reader, device = Reader(payload), self._device
        encoding, shape = read_header(reader, max_values)
        if encoding != Encoding.ROTATED:
            return NoisyGradient(api.decode(payload, device, max_values))
        rows, columns = api.as_matrix(shape)
        dither = uniform.Dither.read(reader, rows, columns)
        rotation = self._unrotator.read(reader, columns, device)
        levels = read_matrix(reader, rows, columns, device, dither.values)
        reader.finish()
        variances, scaled = dither.variances(levels), dither.subtract(levels)
        if rotation:
            rotation.rotate_back(scaled)
        return NoisyGradient(scaled.mul_(dither.step).view(shape), variances)
