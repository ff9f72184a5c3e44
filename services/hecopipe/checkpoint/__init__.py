"""Checkpoints on disk, without their tensors. docs/reference/formats.md describes them."""
