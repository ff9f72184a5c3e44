"""Running `hecopipe train` from its options, for the command line and for the Python API."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from hecopipe.client import training
from hecopipe.client.following import Observer
from hecopipe.client.inputs import Inputs
from hecopipe.client.options import as_options, options_to_save, parse_options, with_saved_options
from hecopipe.client.origin import Origin
from hecopipe.client.run_folder import RunRecord
from hecopipe.core.errors import InputError


def train(*, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Run a job to its end as `hecopipe train` does, and return its summary.

    The options are that command's: `train(model="gpt2", data="faq.csv", out="run", steps=100)`.
    """
    if options.get("detach") or options.get("dashboard"):
        raise InputError("detach and dashboard are only for the command line: use Cluster.submit")
    summary = run(as_options(options | {"out": out}), lambda _: nullcontext(Observer()))
    assert not isinstance(summary, str)
    return summary


def run(
    options: Mapping[str, Any],
    observe: Callable[[str], AbstractContextManager[Observer]],
    dashboard: training.OpenDashboard | None = None,
) -> dict[str, Any] | str:
    """Return the summary, or a detached job's id. `observe` gets "tokens" or "images"."""
    options = with_saved_options(options)
    given, spec = parse_options(options)
    where = given.where()
    record = RunRecord.read(given.out) if given.resume else None
    earlier = record.request if record else None
    saved = options_to_save(options)
    if record:
        is_same = saved["model"] == record.options.get("model")
        origin = Origin.of_resumed_run(given.out, record, given.model, spec, is_same_model=is_same)
    else:
        origin = Origin.of_new_run(given.model, spec)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs.find(origin, given.data, given.eval_data, spec, Path(scratch), earlier)
        job = training.Run(given, saved, inputs, spec, where, dashboard)
        with observe(inputs.unit) as observer:
            return (training.detach if given.detach else training.train)(job, observer)
