"""Settings for the Hugging Face libraries. They are read at import, so this runs before it."""

import os
import sys
from pathlib import Path

_CACHE_VARIABLES = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}


def configure_libraries() -> None:
    # transformers would fetch and run compiled kernels from the hub, and a peer names the model.
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # attention ignores that
    # Triton compiles kernels at run time, with a C compiler that a device may not have.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # NVIDIA's images set it
    # It reports every weight that a stage leaves out on purpose.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def keep_downloads_in(folder: Path) -> None:
    """Cache downloads in `folder` unless a cache is configured, since peers name the models."""
    if not _CACHE_VARIABLES & os.environ.keys():
        os.environ["HF_HUB_CACHE"] = str(folder / "models")
        os.environ.setdefault("HF_XET_CACHE", str(folder / "xet"))


def users_hub_cache() -> dict[str, str]:
    """Return the environment variables that let a service use the user's Hugging Face cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return {} if _CACHE_VARIABLES & os.environ.keys() else {"HF_HOME": str(cache / "huggingface")}


def hub_cache() -> Path:
    given = os.environ | users_hub_cache()
    folder = given.get("HF_HUB_CACHE") or given.get("HUGGINGFACE_HUB_CACHE")
    return Path(folder or Path(given["HF_HOME"], "hub")).expanduser().absolute()
