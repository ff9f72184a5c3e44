"""Messages between services. Knows the network, and no tensors."""
