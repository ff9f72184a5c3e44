"""Training on a node's compute thread. It takes and emits messages, but does no networking."""
