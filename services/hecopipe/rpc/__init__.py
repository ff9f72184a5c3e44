"""gRPC plumbing that every service and the client share."""
