import atexit
import functools
import itertools
import os
import shutil
import socket
import time
from contextlib import suppress

import pytest

SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin"

_PORT_RANGE_SIZE = 2000  # Large, so that an idle port of a session fixture is rarely reissued.


def require_program(program, *, root=False, path=SYSTEM_PATH):
    """Return the path of `program`. If it is missing, skip the test, or in CI fail it."""
    program_path = shutil.which(program, path=path)
    if program_path and (not root or os.geteuid() == 0):
        return program_path
    reason = f"needs {program}" + (", and root to run it" if root else "")
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


def wait_until(condition, description="the condition", timeout=30):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
    return value


@functools.cache
def _reserve_port_range():
    """Reserve a port range below the ephemeral range, by listening on its first port until exit."""
    for first_port in range(12_000, 32_000, _PORT_RANGE_SIZE):
        with suppress(OSError):
            reservation = socket.create_server(("127.0.0.1", first_port))
            atexit.register(reservation.close)
            return itertools.cycle(range(first_port + 1, first_port + _PORT_RANGE_SIZE))
    raise RuntimeError("no port range is free")


def find_free_port():
    for port in itertools.islice(_reserve_port_range(), _PORT_RANGE_SIZE):
        try:
            socket.create_server(("127.0.0.1", port)).close()
            return port
        except OSError:
            continue
    raise RuntimeError("no port is free")
