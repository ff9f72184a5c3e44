"""Settings for the Hugging Face libraries. They are read at import, so this runs before it."""

import os


def configure_libraries() -> None:
    # transformers would fetch and run compiled kernels from the hub, and a peer names the model.
    os.environ["USE_HUB_KERNELS"] = "0"
    # It reports every weight that a stage leaves out on purpose.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
