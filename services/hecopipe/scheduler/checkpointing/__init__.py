"""Saving checkpoints, backing them up, and choosing the one to restore."""
