"""Benchmarks, each run as `python -m hecopipe.bench.NAME`. Not part of the public interface."""
