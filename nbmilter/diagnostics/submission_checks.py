"""Checks that nbmilter sees mail on the submission ports, and that its outage doesn't stop it."""

import re
import socket
from collections.abc import Iterator

from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.config.values import SocketAddress
from nbmilter.diagnostics.finding import APPLY_POSTFIX_CONFIG, Finding
from nbmilter.postfix.listeners import (
    PostfixListener,
    format_endpoint,
    has_endpoint,
    read_listeners,
)
from nbmilter.postfix.submission import get_submission_milter_address, is_submission_listener

_TOPIC = "submission"
_DEFAULT_ACTION = re.compile(r"\bdefault_action\s*=\s*(\w+)")
_CONNECT_TIMEOUT_SECONDS = 5


def check_submission_ports(settings: Settings, *, can_probe: bool) -> Iterator[Finding]:
    """`can_probe` is whether the daemon is running."""
    address = get_submission_milter_address(settings)
    if address and settings.correspondents.enabled:
        for listener in filter(is_submission_listener, read_listeners()):
            yield _check_listener(listener, address, can_probe=can_probe)


def _check_listener(
    listener: PostfixListener, address: SocketAddress, *, can_probe: bool
) -> Finding:
    name, endpoint = listener.name, format_endpoint(address)
    entries = split_list(listener.parameters.get("smtpd_milters", ""))
    entry = next((entry for entry in entries if has_endpoint(entry, endpoint)), None)
    if entry is None:
        text = f"nbmilter does not see mail sent through {name}, so replies to it may be flagged"
        return Finding("warning", _TOPIC, text, APPLY_POSTFIX_CONFIG)
    match = _DEFAULT_ACTION.search(entry)
    if (match[1] if match else listener.parameters.get("milter_default_action")) != "accept":
        text = f"users can't send mail through {name} while nbmilter is down"
        return Finding("warning", _TOPIC, text, APPLY_POSTFIX_CONFIG)
    if can_probe and not _is_listening(address):
        text = f"nothing listens on {address}, so mail sent through {name} is not recorded"
        return Finding("warning", _TOPIC, text, "See nbmilter's log, and restart it.")
    return Finding("ok", _TOPIC, f"{name} shows outgoing mail to nbmilter, and works without it")


def _is_listening(address: SocketAddress) -> bool:
    try:
        if address.path:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_CONNECT_TIMEOUT_SECONDS)
                probe.connect(address.path)
        else:
            socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True
