"""Checkpoints on disk, without their tensors. docs/formats.md describes them."""
