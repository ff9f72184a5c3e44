"""Replicas of a model on nodes, and the supervisor that restarts them after a failure."""
