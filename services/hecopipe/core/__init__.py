"""Errors, seeds, threads and tasks, which every other package uses."""
