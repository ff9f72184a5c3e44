"""Talking to a scheduler, and starting one for a local run. Knows no torch."""
