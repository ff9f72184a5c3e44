"""The registered nodes, and the calls to them."""
