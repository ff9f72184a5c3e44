"""Import the modules that take a service seconds to load, for the fork server of `forked`."""

import os
from importlib import import_module

from hecopipe.model.library import configure_libraries

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # gRPC is imported here, and not yet used
configure_libraries()
for module in (
    "hecopipe.cli.main",
    "hecopipe.node.node",
    "hecopipe.node.hardware",
    "hecopipe.scheduler.server.runner",
    "hecopipe.scheduler.server.service",
    "hecopipe.scheduler.serving.served",
    "hecopipe.scheduler.workloads.text",
    "hecopipe.model.export",
    "transformers.models.gpt2.modeling_gpt2",
):
    import_module(module)
