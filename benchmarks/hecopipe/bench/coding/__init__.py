"""The gradient-coding benchmark, which runs every scheme under three kinds of straggling."""
