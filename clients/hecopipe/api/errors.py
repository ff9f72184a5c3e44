"""Errors in the form that OpenAI's API has."""

from __future__ import annotations

import logging
import re
from typing import Any

from pydantic import ValidationError

from hecopipe.core.errors import HecopipeError, InputError, LimitError, describe
from hecopipe.rpc.errors import NotFoundError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._code, self._param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return _of_validation(error)
        if isinstance(error, LimitError):
            return cls(429, str(error), "rate_limit_exceeded")
        if isinstance(error, InputError) and not isinstance(error, NotFoundError):
            return cls(
                400, str(error), "context_length_exceeded" * ("no room" in str(error)) or None
            )
        if isinstance(error, HecopipeError):
            return cls(503, str(error))
        log.error("unexpected error", exc_info=error)
        return cls(500, describe(error))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, kind)}
        return {"error": fields | {"param": self._param, "code": self._code}}


def _of_validation(error: ValidationError) -> ApiError:
    problem = error.errors()[0]
    # A union's member is named in the location too, as "str" or "list[...]".
    names = (str(each) for each in problem["loc"] if re.fullmatch(r"\w+", str(each)))
    param = ".".join(each for each in names if each != "str")[:200]
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {message}" if param else message, param=param or None)
