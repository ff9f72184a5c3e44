"""Benchmarks of workers that are pipelines, and of local steps."""
