"""The scheduler's gRPC services, and its queue of jobs."""
