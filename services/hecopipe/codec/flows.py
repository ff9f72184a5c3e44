"""Coding a flow: the activations, or the gradients, that cross one cut, one tensor after another.

Both ends learn from the tensors so far, so payloads must be decoded in the order of their encoding.
The light mode leaves out prediction and codes levels with zstd, for about half the time.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
import torch

from hecopipe.codec import api, uniform
from hecopipe.codec.contexts import read_matrix, write_matrix
from hecopipe.codec.entropy import read_levels, write_levels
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
        self.sensitivity, self._rotators = WeightingLearner(), (Rotator(), Rotator())  # by mode
        self._predictor: RowPredictor | None = None

    def encode(
        self, tensor: torch.Tensor, tokens: Tokens, bits: float, *, light: bool = False
    ) -> tuple[bytes, torch.Tensor]:
        """Return the payload, and the error that each value will arrive with."""
        matrix = tensor.detach().float().flatten(0, -2)
        if (peak := api.quantizable_peak(matrix)) is None:
            return api.encode(tensor, "fp32"), torch.zeros_like(matrix)
        self._predictor = self._predictor or RowPredictor(matrix.shape[1], matrix.device)
        header, has_changed = self.sensitivity.header()
        for rotator in self._rotators if has_changed else ():
            rotator.expect_change()
        step = uniform.centred_step(matrix, peak, bits)[0]
        if light:
            centres, predicted = uniform.write_mean(matrix, step)
            is_known = [False] * len(matrix)
        else:
            centres, predicted = b"", self._predictor.predict(keys := Keys.of(tokens))
            is_known = self._predictor.knows_contexts(keys)
        scaled, weighting = matrix - predicted, self.sensitivity.weighting
        if weighting:
            weighting.apply(scaled)
        step = max(step, float(np.float32(uniform.min_step(uniform.peak_of(scaled)))))
        rotation, rotation_header = self._rotators[light].rotate(scaled.div_(step))
        levels = scaled.sub(scaled.sign(), alpha=_DEAD_ZONE).round_()
        gains = write_gains(scaled, levels, is_known)
        body = write_levels(levels) if light else write_matrix(levels)
        apply_gains(levels, Reader(gains))
        decoded = _restored(levels, step, rotation, weighting, predicted)
        if not light:
            self._predictor.learn(keys, decoded)
        encoding = Encoding.LIGHT_CENTRED if light else Encoding.PREDICTED
        parts = struct.pack("<f", step), header, rotation_header, body, gains, centres
        return write_header(encoding, tuple(tensor.shape)) + b"".join(parts), decoded.sub_(matrix)


class ActivationDecoder:
    def __init__(self, device: torch.device) -> None:
        self._unrotators, self._device = (Unrotator(), Unrotator()), device
        self._predictor: RowPredictor | None = None
        self._weighting: Weighting | None = None

    def decode(self, payload: bytes, tokens: Tokens) -> torch.Tensor:
        """Decode the flow's next payload, which may also be one that `encode` made."""
        reader, device = Reader(payload), self._device
        encoding, shape = read_header(reader, MAX_VALUES)
        if not (light := encoding == Encoding.LIGHT_CENTRED) and encoding != Encoding.PREDICTED:
            return api.decode(payload, device)
        rows, columns = api.as_matrix(shape)
        self._predictor = self._predictor or RowPredictor(columns, device)
        if (rows, columns) != (tokens.ids[:, tokens.start :].size, self._predictor.columns):
            raise PayloadError(f"its shape {shape} is not that of its microbatch")
        step = uniform.read_step(reader)
        self._weighting = read_weighting(reader, self._weighting, columns, device)
        rotation = self._unrotators[light].read(reader, columns, device)
        levels = (read_levels if light else read_matrix)(reader, rows, columns, device)
        apply_gains(levels, reader)
        if light:
            predicted = uniform.read_mean(reader, columns, device)
        else:
            predicted = self._predictor.predict(keys := Keys.of(tokens))
        reader.finish()
        decoded = _restored(levels, step, rotation, self._weighting, predicted)
        if not light:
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

    def encode(self, tensor: torch.Tensor, bits: float, seed: int, *, light: bool = False) -> bytes:
        matrix = tensor.detach().float().flatten(0, -2)
        if (peak := api.quantizable_peak(matrix)) is None:
            return api.encode(tensor, "fp32")
        step = uniform.dithered_step(matrix, peak, bits)
        _, rotation_header = self._rotator.rotate(scaled := matrix / step)
        dither = uniform.Dither.for_rows(scaled, step, seed)
        levels, encoding = (
            dither.round(scaled),
            Encoding.LIGHT_ROTATED if light else Encoding.ROTATED,
        )
        body = write_levels(levels) if light else write_matrix(levels, dither.values)
        return (
            write_header(encoding, tuple(tensor.shape)) + dither.header() + rotation_header + body
        )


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
        if encoding not in (Encoding.ROTATED, Encoding.LIGHT_ROTATED):
            return NoisyGradient(api.decode(payload, device, max_values))
        rows, columns = api.as_matrix(shape)
        dither = uniform.Dither.read(reader, rows, columns)
        rotation = self._unrotator.read(reader, columns, device)
        if encoding == Encoding.LIGHT_ROTATED:
            levels = read_levels(reader, rows, columns, device)
        else:
            levels = read_matrix(reader, rows, columns, device, dither.values)
        reader.finish()
        variances, scaled = dither.variances(levels), dither.subtract(levels)
        if rotation:
            rotation.rotate_back(scaled)
        return NoisyGradient(scaled.mul_(dither.step).view(shape), variances)
