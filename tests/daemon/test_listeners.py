"""Invariants of the table of listeners, and the sockets that are opened for its rows."""

import socket

import pytest

from nbmilter.config.reloadable import RESTART_REQUIRED_KEYS
from nbmilter.daemon.listeners import LISTENERS, get_enabled_listeners
from nbmilter.daemon.sockets import open_listening_sockets


@pytest.mark.parametrize("listener", LISTENERS, ids=lambda listener: listener.name)
def test_listener_settings_require_a_restart(listener):
    assert listener.name in RESTART_REQUIRED_KEYS


def test_unix_socket_is_shared_by_workers_and_replaces_a_stale_file(site, tmp_path):
    path = tmp_path / "socket"
    site.configure(proxy=None, milter={"listen": f"unix:{path}"})
    ((listener, section),) = get_enabled_listeners(site.settings)
    assert listener.name == "milter"
    for _ in range(2):
        first, second = open_listening_sockets(section.listen, "milter.listen", 2)
        with first, socket.socket(socket.AF_UNIX) as client:
            assert first is second
            assert client.connect_ex(str(path)) == 0
