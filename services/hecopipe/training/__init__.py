"""What a node's compute thread does. It knows messages, and no network."""
