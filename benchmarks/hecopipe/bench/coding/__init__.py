"""The gradient-coding benchmark: every scheme, under three kinds of straggling."""
