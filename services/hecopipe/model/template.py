"""Rendering a chat template as transformers does, within limits of time and memory."""

from __future__ import annotations

import json
import subprocess
import threading
from contextlib import suppress
from typing import Any

from hecopipe.core import confined
from hecopipe.core.errors import LimitError, TemplateError
from hecopipe.model import template_process

_STOPPED = "the model's chat template {}: correct it, or use another model"


class _Renderer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._template: str | None = None  # the one last sent to the process

    def render(self, template: str, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Render a chat. Raise `TemplateError` if it is refused, or `LimitError` at a limit."""
        with self._lock:
            while not (line := self._ask(template, {"conversations": [messages], **variables})):
                status = self._reap()
                if status == confined.OUT_OF_TIME:
                    limit = f"{template_process.MAX_SECONDS:.0f} s"
                    raise LimitError(_STOPPED.format(f"is too slow, and was stopped after {limit}"))
                if status != template_process.IDLE:
                    raise LimitError(_STOPPED.format("takes too much memory, and was stopped"))
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise TemplateError(f"the model's chat template refuses it: {answer['error']}")
        return answer["text"]

    def _ask(self, template: str, request: dict[str, Any]) -> bytes:
        process = self._process = self._process or confined.start(template_process.__name__)
        assert process.stdin and process.stdout
        if template != self._template:
            request["chat_template"] = self._template = template
        try:
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return process.stdout.readline()
        except BrokenPipeError:
            return b""
        except BaseException:  # its answer would be taken for the next request's
            process.kill()
            self._reap()
            raise

    def _reap(self) -> int:
        process, self._process, self._template = self._process, None, None
        assert process is not None
        with suppress(BrokenPipeError):
            process.communicate()
        return process.wait()


render = _Renderer().render
