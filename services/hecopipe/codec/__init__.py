"""Tensor compression into self-describing payloads; docs/design/codec.md has the format."""

from hecopipe.codec.api import decode, encode, noise_variance
from hecopipe.codec.rotation import Rotator, Unrotator

__all__ = ["Rotator", "Unrotator", "decode", "encode", "noise_variance"]
