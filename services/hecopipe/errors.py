"""Expected errors. Their message is all that a user sees: the cause, and the way out."""


class HecopipeError(Exception):
    """The job failed."""

    exit_status = 1


class InputError(HecopipeError):
    """What the user asked for or supplied cannot work."""

    exit_status = 2


class PeerError(HecopipeError):
    """Another service sent something that breaks the protocol."""


def describe(error: BaseException) -> str:
    """One line about any exception."""
    if isinstance(error, HecopipeError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
