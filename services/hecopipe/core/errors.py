"""Expected errors. Their message is all that a user sees: the cause, and the way out."""

import errno

# torch, safetensors and SQLite tell these apart only in words.
_NO_MEMORY = (
    "out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed",
    "nvml_success == r",  # on a Jetson, torch fails while it describes the shortage
)  # fmt: skip
_NO_SPACE = ("no space left", "disk is full", "quota exceeded")


class HecopipeError(Exception):
    """An expected failure, which is reported without a traceback."""

    exit_status = 1

    def __init__(self, message: str, node: str = "") -> None:
        """`node` names the node that probably caused the failure, if one did."""
        super().__init__(message)
        self.node = node


class InputError(HecopipeError):
    """What the user asked for or supplied cannot work."""

    exit_status = 2


class LimitError(InputError):
    """A request exceeds one of a service's limits on size or number."""


class TemplateError(InputError):
    """A model's chat template cannot express this chat."""


class RetryableError(HecopipeError):
    """A node or a link is gone, and the job may go on without it or when it is back."""


class PeerError(HecopipeError):
    """Another service sent something that breaks the protocol."""


def describe(error: BaseException) -> str:
    """Return a one-line message for any exception, with advice if memory or disk ran out."""
    if isinstance(error, HecopipeError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory: lower --batch-size or --seq-len, or add a device"
    if is_disk_full(error):
        path = error.filename if isinstance(error, OSError) else None
        return f"the disk is full{f' at {path}' if path else ''}: make room there"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _NO_MEMORY)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return any(sign in str(error).lower() for sign in _NO_SPACE)
