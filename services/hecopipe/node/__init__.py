"""The node service: one process per device, which runs its part of the current plan."""
