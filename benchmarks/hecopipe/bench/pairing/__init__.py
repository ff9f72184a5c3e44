"""Paired devices as processes, each in a network namespace of its own or all on loopback."""
