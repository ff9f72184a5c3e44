"""Tensors to bytes and back. A payload describes itself; docs/codec.md has the format."""

from hecopipe.codec.api import decode, encode

__all__ = ["decode", "encode"]
