"""Keeping the scheduler's state on its nodes, and taking it back from them."""
