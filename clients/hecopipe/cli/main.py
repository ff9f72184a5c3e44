"""The entry point: it registers the commands, and turns expected errors into exit statuses."""

from __future__ import annotations

import io
import os
import signal
import sys
from typing import Annotated

import typer

from hecopipe.cli import (
    bench,
    certs,
    dashboard,
    data,
    doctor,
    export,
    generate,
    health,
    jobs,
    members,
    pairing,
    plan,
    serve,
    services,
    status,
    train,
)
from hecopipe.cli.options import flag
from hecopipe.cli.terminal import report_error
from hecopipe.core.errors import HecopipeError

app = typer.Typer(
    help="Fine-tune a language model across a few small devices, over bad Wi-Fi.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(train.train)
app.command()(generate.generate)
app.command()(serve.serve)
app.command()(export.export)
app.command()(data.data)
app.command()(plan.plan)
app.command()(doctor.doctor)
app.command()(pairing.start)
app.command()(pairing.join)
app.command()(members.members)
app.command()(members.invite)
app.command()(members.revoke)
app.command()(members.install)
app.command()(services.scheduler)
app.command()(services.node)
app.command()(status.status)
app.command()(dashboard.dashboard)
app.command()(health.health)
app.command()(jobs.jobs)
app.command()(jobs.attach)
app.command()(jobs.stop)
app.command()(certs.certs)
app.command()(bench.bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("hecopipe"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, flag("version", "Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log repeats what our errors say
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children exec at once
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        app(prog_name="hecopipe")
    except (HecopipeError, OSError) as error:
        sys.exit(report_error(error))
