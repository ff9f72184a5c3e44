"""gRPC plumbing that every service and the client share."""

import os

# Read when gRPC starts. Its own resolver knows no NAME.local.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
