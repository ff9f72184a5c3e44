"""Tensors to bytes and back. A payload describes itself; docs/codec.md has the format."""

from hecopipe.codec.api import decode, encode, noise_variance
from hecopipe.codec.rotation import Rotator, Unrotator

__all__ = ["Rotator", "Unrotator", "decode", "encode", "noise_variance"]
