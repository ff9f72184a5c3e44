"""All that `hecopipe train` does, from its options."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from hecopipe.client import training
from hecopipe.client.following import Observer, Quiet
from hecopipe.client.inputs import Inputs
from hecopipe.client.options import as_options, parse_options, with_earlier, worth_keeping
from hecopipe.client.run_folder import RunRecord
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address


def train(*, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Run a job to its end as `hecopipe train` does, and return its summary.

    The options are that command's: `train(model="gpt2", data="faq.csv", out="run", steps=100)`.
    """
    if options.get("detach") or options.get("dashboard"):
        raise InputError("detach and dashboard are the command's: see Cluster.submit")
    summary = run(as_options(options | {"out": out}), lambda _: nullcontext(Quiet()))
    assert not isinstance(summary, str)
    return summary


def run(
    options: Mapping[str, Any],
    observe: Callable[[str], AbstractContextManager[Observer]],
    dashboard: Callable[[Observer, Address], AbstractContextManager[object]] | None = None,
) -> dict[str, Any] | str:
    """The summary, or a detached job's id. `observe` is told what the job's tokens are called."""
    options = with_earlier(options)
    given, spec = parse_options(options)
    where = given.where()
    record = RunRecord.read(given.out) if given.resume else None
    earlier = record.request if record else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = Inputs.find(given.model, given.data, given.eval_data, spec, scratch, earlier)
        observer = stack.enter_context(observe(inputs.unit))

        def beside(address: Address) -> AbstractContextManager[object]:
            return dashboard(observer, address) if dashboard and given.dashboard else nullcontext()

        wanted = training.Run(
            inputs,
            spec,
            where,
            given.out,
            worth_keeping(options),
            given.start,
            beside,
            given.samples,
        )
        return (training.detach if given.detach else training.train)(wanted, observer)
