"""Tensor compression into self-describing payloads; docs/design/codec.md has the format."""

from hecopipe.codec.api import decode, encode, noise_variance

__all__ = ["decode", "encode", "noise_variance"]
