"""The `hecopipe doctor` command."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

from hecopipe.cli import options as shared
from hecopipe.cli.options import env_option
from hecopipe.cli.terminal import printable
from hecopipe.core.errors import HecopipeError


def doctor(
    scheduler: Annotated[
        str | None,
        env_option(
            "scheduler", "Check this scheduler's cluster.", "HOST:PORT", "this device's own"
        ),
    ] = None,
    as_json: shared.Json = False,
    state: shared.DeviceState = None,
    certs: shared.Certs = None,
    insecure: shared.Insecure = False,
) -> None:
    """Check a cluster and each of its links, and say what to fix."""
    from hecopipe.cli.checkups import Finding, examine

    findings: list[Finding] = []
    for finding in examine(scheduler, certs, insecure, state):
        findings.append(finding)
        if not as_json:
            print(printable(f"{finding.verdict:<8}{finding.text}"), flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    if count := sum(each.verdict == "problem" for each in findings):
        raise HecopipeError(f"{count} problem{'s' * (count > 1)} to fix")
