"""Tensors to bytes and back. A payload describes itself; docs/codec.md has the format."""

from hecopipe.codec.api import decode, encode, noise_variance

__all__ = ["decode", "encode", "noise_variance"]
