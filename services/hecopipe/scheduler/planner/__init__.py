"""Turning measurements into a plan, without I/O. docs/design/planner.md has the cost model."""
