"""Benchmarks of how the cost of a job grows with the number of devices."""
