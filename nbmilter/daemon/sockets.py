"""Listening sockets. The supervisor owns them, so a replacement worker inherits the backlog."""

import socket
from pathlib import Path

from nbmilter.config.values import Address, SocketAddress
from nbmilter.errors import UnavailableError

BACKLOG = 1024


def open_listening_sockets(
    address: Address, setting_key: str, process_count: int = 1
) -> list[socket.socket]:
    """Return a socket on `address` for each process. Errors name `setting_key`."""
    try:
        if isinstance(address, SocketAddress) and address.path:
            return [_open_unix_socket(Path(address.path))] * process_count
        exclusive_socket = _open_tcp_socket(address, reuse_port=False)
        if process_count == 1:
            return [exclusive_socket]
        # The kernel distributes connections over sockets with SO_REUSEPORT. The exclusive bind
        # has verified that no other program has such a socket on the port.
        exclusive_socket.close()
        return [_open_tcp_socket(address, reuse_port=True) for _ in range(process_count)]
    except OSError as error:
        cause = error.strerror or error
        raise UnavailableError(f"{setting_key}: can't listen on {address}: {cause}") from error


def _open_tcp_socket(address: Address, *, reuse_port: bool) -> socket.socket:
    tcp_socket = socket.create_server(
        (address.host, address.port),
        family=socket.AF_INET6 if ":" in address.host else socket.AF_INET,
        backlog=BACKLOG,
        reuse_port=reuse_port,
        dualstack_ipv6=address.host == "::",
    )
    tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return tcp_socket


def _open_unix_socket(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) != 0:
            path.unlink()  # A stale socket file from an earlier run.
    unix_socket = socket.socket(socket.AF_UNIX)
    unix_socket.bind(str(path))
    # Like a loopback port, it accepts all local users, unless its directory's mode excludes them.
    path.chmod(0o666)
    unix_socket.listen(BACKLOG)
    return unix_socket
