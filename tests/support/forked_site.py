"""A Site whose daemon is forked from a server that has imported nbmilter already.

Imports take most of a daemon's start. The forked process runs the same `nbmilter serve`.
"""

import multiprocessing
import os
import subprocess
import sys
from unittest import mock

from nbmilter.cli import main
from tests.support.site import Site

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "__main__",
        __name__,
        "nbmilter.daemon.supervisor",
        "nbmilter.daemon.services",
        "nbmilter.cli.serve",
        "nbmilter.storage.migrations.runner",
        "sqlalchemy.dialects.sqlite",
    ]
)


def _run_daemon(config_path, log_path, env, constants):
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(env)
    for target, value in constants.items():
        mock.patch(target, value).start()
    sys.argv = ["nbmilter", "serve", "--config", str(config_path)]
    main()


class _DaemonProcess(_CONTEXT.Process):
    """Adds the methods of `subprocess.Popen` that Site uses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired("nbmilter serve", timeout)
        return self.exitcode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)


class ForkedSite(Site):
    def __init__(self, directory, constants=frozendict(), **settings):
        """`constants` maps dotted names, such as those of timeouts, to their daemon's values."""
        super().__init__(directory, **settings)
        self._constants = dict(constants)

    def spawn_daemon(self, env):
        arguments = self.config, self.directory / "log", dict(env), self._constants
        process = _DaemonProcess(target=_run_daemon, args=arguments)
        process.start()
        return process
