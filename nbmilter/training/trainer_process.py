"""Runs a refit in a subprocess, so that its memory is returned to the system when it ends.

The subprocess is not a `multiprocessing.Process`. The daemon has threads, which rules out "fork",
and "spawn" imports from the working directory and fails if the daemon's user can't enter it.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from nbmilter.config.root import Settings
from nbmilter.errors import UnavailableError, UserError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.storage import connect_store
lazy from nbmilter.training.trainer import Trainer


class TrainerProcess:
    """The child's stdin is a duplex connection. It receives the settings, and sends log records,
    an error message if the refit fails, and its CPU time."""

    def __init__(self, settings: Settings) -> None:
        self.cpu_seconds = 0.0  # Set when the child exits, unless it is killed.
        self._settings = settings
        self._connection, child_connection = Pipe()
        python_path = os.pathsep.join(filter(None, sys.path))
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_connection.fileno(),
                env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},
            )

    def wait(self) -> None:
        """Run the refit and forward its log records. Raises UnavailableError if it fails."""
        error_message = None
        # Either exception means that the child has exited, which its exit status explains.
        with self._connection, suppress(EOFError, OSError):
            self._connection.send(self._settings)
            while True:
                match self._connection.recv():
                    case str(logger_name), int(level), str(text):
                        logging.getLogger(logger_name).log(level, "%s", text)
                    case str(text):
                        error_message = text
                    case float(cpu_seconds):
                        self.cpu_seconds = cpu_seconds
        exit_status = self._process.wait()
        if exit_status < 0:
            hint = ", perhaps for lack of memory" if exit_status == -signal.SIGKILL else ""
            raise UnavailableError(f"the trainer was killed by signal {-exit_status}{hint}")
        if exit_status:
            raise UnavailableError(error_message or f"the trainer exited with status {exit_status}")

    def kill(self) -> None:
        self._process.kill()


class _ConnectionHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send((record.name, record.levelno, self.format(record)))


def _exit_with_parent(connection: Connection) -> None:
    connection.poll(None)  # Returns when the parent's end of the connection closes.
    os._exit(1)


def _run_child() -> int:
    for signal_number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)
    # A duplicate, so that the connection stays open until the process has exited.
    connection = Connection(os.dup(sys.stdin.fileno()))
    settings = connection.recv()
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    logging.getLogger().addHandler(_ConnectionHandler(connection))
    logging.getLogger("nbmilter").setLevel(logging.INFO)
    try:
        trainer = Trainer(settings, connect_store(settings))
        trainer.run_deferred_trials()
        trainer.update_model()
        trainer.prepare_base_fits()
    except Exception as error:
        connection.send(sanitize_text(str(error) or type(error).__name__))
        if not isinstance(error, UserError | OSError):
            raise
        return 1
    finally:
        connection.send(time.process_time())
    return 0


if __name__ == "__main__":
    sys.exit(_run_child())
