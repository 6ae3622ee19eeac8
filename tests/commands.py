"""Runs installed commands in processes of their own, forked from one that has paid for the imports already."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

_POLL, _POLLS = 0.02, 15_000  # five minutes, in which a suspended machine's time does not count

_context = multiprocessing.get_context("forkserver")


def _become(command, arguments, environment, output, fault):
    os.setsid()
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [command, *arguments]
    if fault:
        fault()
    (script,) = entry_points(group="console_scripts", name=command)
    sys.exit(script.load()())


class Command:
    """`fault` is a module-level function that runs first in the new process. A variable set to None is unset."""

    def __init__(self, command, *arguments, fault=None, **variables):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        _context.set_forkserver_preload(["nnunetv2.run.run_training", "nnunet_mamba.training.launch", "torch._dynamo"])
        self.process = _context.Process(
            target=_become, args=(command, list(map(str, arguments)), environment, self._output.name, fault)
        )
        self.process.start()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    @property
    def status(self):
        self._wait_until(lambda: not self.process.is_alive())
        return self.process.exitcode

    def succeeds(self):
        assert self.status == 0, self.output
        return self.output

    def is_refused(self):
        """Returns the one message."""
        assert self.status == 1, self.output
        assert "Traceback" not in self.output
        (message,) = [line for line in self.output.splitlines() if line.startswith("error: ")]
        return message

    def wait_for(self, text):
        self._wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output
        return self

    def _wait_until(self, condition):
        for _ in range(_POLLS):
            if condition():
                return
            time.sleep(_POLL)
        self.signal_group(signal.SIGKILL)
        raise TimeoutError(self.output)

    def signal_group(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)
