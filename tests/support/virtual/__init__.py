"""Real services in one process, on a virtual clock and over gRPC in memory."""
