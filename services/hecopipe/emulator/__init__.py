"""A model of a wireless network. Pure: time and randomness are arguments.

It serves `--scenario`, the link's simulated tests and the packet-level benchmarks alike.
"""
