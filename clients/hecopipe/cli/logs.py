"""A service's log: lines for a person, or for a collector."""

from __future__ import annotations

import json
import logging
from datetime import datetime, timezone
from enum import Enum

from hecopipe.cli.terminal import printable


class LogFormat(str, Enum):
    text = "text"
    json = "json"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Names come from peers, and must not start a line of their own."""
        return printable(super().formatMessage(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(
                "T", "milliseconds"
            ),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if job := getattr(record, "job", None):
            fields["job"] = job
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def start_logging(kind: LogFormat) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if kind is LogFormat.json else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("hecopipe").setLevel(logging.INFO)
