"""Benchmarks that kill, freeze and cut off real services."""
