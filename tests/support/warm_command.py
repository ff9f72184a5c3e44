"""The command line in a process forked with its imports done, which saves seconds a call."""

import gc
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hecopipe.bench.forks import fork_context

_context = fork_context(
    "hecopipe.bench.faults.warm",
    "hecopipe.cli.checkups",
    "hecopipe.cli.progress",
    "hecopipe.client.report",
    "hecopipe.client.runs",
    "hecopipe.client.training",
    "hecopipe.scheduler.workloads.images",
    "matplotlib.backends.backend_svg",
    "transformers.models.llama.modeling_llama",
    "transformers.models.resnet.modeling_resnet",
)


class WarmCommand:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments):
        ours, its = zip(*(_context.Pipe(False) for _ in range(2)), strict=True)
        given = arguments, dict(os.environ), *its
        self._process = _context.Process(target=_run, args=given, daemon=True)
        self._process.start()
        self.pid, self._unread = self._process.pid, None
        self.stdout, self.stderr = (os.fdopen(os.dup(end.fileno())) for end in ours)
        for end in (*ours, *its):
            end.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "the command has not ended"
        return self.returncode

    def communicate(self, timeout=None):
        if self._unread is None:
            pool = ThreadPoolExecutor(2)
            self._unread = [pool.submit(_read, stream) for stream in (self.stdout, self.stderr)]
            pool.shutdown(wait=False)
        try:
            self.wait(timeout)
        finally:
            self.kill()
        return tuple(each.result() for each in self._unread)

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read(stream):
    if stream.closed:
        return ""
    with stream:
        return stream.read()


def _run(arguments, environment, stdout, stderr):
    gc.freeze()
    os.environ.update(environment)
    for number, end in enumerate((stdout, stderr), 1):
        os.dup2(end.fileno(), number)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
    sys.argv = ["hecopipe", *arguments]
    runpy.run_module("hecopipe.cli", run_name="__main__")
