"""The node service: one process per device, which does what the current plan says."""
