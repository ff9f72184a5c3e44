"""The child process that renders chat templates. Requests and answers are lines of JSON."""

from __future__ import annotations

import json
import signal
import sys
import time

from hecopipe.core import confined
from hecopipe.core.errors import describe

MAX_SECONDS = 5.0
IDLE = -signal.SIGALRM  # the exit status of a process that nobody has asked for a while
_IDLE_SECONDS = 60
_MAX_MEMORY_BYTES = 1 << 30
_MAX_ADDED_CHARACTERS = 1 << 20
# Each request earns time, so that a template is also stopped if it is slow on every row.
_SECONDS_PER_REQUEST, _SECONDS_PER_BYTE = 0.05, 2e-6


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # it takes seconds to import
    from transformers.utils.chat_template_utils import render_jinja_template

    confined.limit_memory(_MAX_MEMORY_BYTES)
    template, credit_s = "", MAX_SECONDS
    for line in sys.stdin.buffer:
        signal.alarm(0)
        request, started = json.loads(line), time.process_time()
        template = request.pop("chat_template", template)
        credit_s = min(credit_s + _SECONDS_PER_REQUEST, MAX_SECONDS) + _SECONDS_PER_BYTE * len(line)
        confined.limit_time(credit_s)
        try:
            (text,), _ = render_jinja_template(chat_template=template, **request)  # type: ignore
            if len(text) > 10 * len(line) + _MAX_ADDED_CHARACTERS:
                raise MemoryError
            answer = {"text": text}
        except MemoryError:
            sys.exit(1)
        except Exception as error:
            answer = {"error": describe(error).removeprefix("TemplateError: ")}
        confined.limit_time(0)
        credit_s = max(0.0, credit_s - (time.process_time() - started))
        print(json.dumps(answer), flush=True)
        signal.alarm(_IDLE_SECONDS)


if __name__ == "__main__":
    main()
