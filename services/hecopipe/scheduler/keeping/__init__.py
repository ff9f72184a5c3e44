"""When to save and copy checkpoints, which to keep, and which to go on from."""
