"""Sends a test message through Postfix, to prove that nbmilter receives and scores it.

nbmilter discards the probe. If Postfix bypasses nbmilter, the probe still reaches no mailbox:

- With the milter, content is sent only after nbmilter has confirmed that it sees the envelope.
- With a before-queue or front proxy, the probe exceeds hopcount_limit, so Postfix cannot queue it.
- After the queue, its recipient has no mailbox, and its null sender gets no bounce.
"""

import re
import secrets
import smtplib
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.utils import formatdate
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from nbmilter.config.postfix_commands import PostfixCommandError, run_postfix_command
from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.delivery.client_identity import build_proxy_header
from nbmilter.filtering.probes import PROBE_PREFIX, TOKEN_BYTES, ProbeReport, get_result_path
from nbmilter.mail.envelope import Client
from nbmilter.postfix.listeners import PostfixListener
from nbmilter.util.files import create_private_file

type Placement = Literal["before-queue", "after-queue", "front", "milter"]

PROBE_RECIPIENT = "nbmilter-probe@nbmilter.invalid"  # RFC 2606: the domain cannot exist.
_SMTP_TIMEOUT_SECONDS = 40  # More than Postfix's milter_connect_timeout.
_REPORT_TIMEOUT_SECONDS = {"after-queue": 15.0, "milter": 3.0}
_POLL_SECONDS = 0.02
_DEFAULT_HOP_LIMIT = 50


class ProbeResult(NamedTuple):
    # bypassed: Postfix accepted it without nbmilter. failed: a connection or a filter failed.
    # refused: Postfix's own restrictions refused the envelope, so nothing is proven.
    status: Literal["scored", "bypassed", "failed", "refused"]
    detail: str = ""
    report: ProbeReport | None = None


class _ProbeError(Exception):
    def __init__(self, status: Literal["bypassed", "failed", "refused"], detail: str) -> None:
        self.result = ProbeResult(status, detail)


def send_probe_message(
    settings: Settings,
    placement: Placement,
    listener: PostfixListener,
    report_timeout_seconds: float | None = None,
) -> ProbeResult:
    """Send one probe to `listener`. The caller needs write access to `settings.state_dir`."""
    if report_timeout_seconds is None:
        report_timeout_seconds = _REPORT_TIMEOUT_SECONDS.get(placement, 0)
    try:
        if placement == "milter":
            _probe_envelope(settings, listener, report_timeout_seconds)
        report = _probe_content(settings, placement, listener, report_timeout_seconds)
    except _ProbeError as error:
        return error.result
    except OSError as error:  # Includes smtplib's exceptions.
        return ProbeResult("failed", str(error))
    return ProbeResult("scored", report=report)


def _probe_envelope(settings: Settings, listener: PostfixListener, timeout_seconds: float) -> None:
    with _create_result_file(settings) as (token, result_path):
        with _connect_listener(listener, settings) as client:
            reply = client.docmd(
                f"MAIL FROM:<{PROBE_PREFIX}{token}@{_get_hostname(listener, settings)}>"
            )
            _require_code(reply, 250, "MAIL")
            client.quit()  # Postfix may buffer milter events until the session ends.
        if _wait_for_report(result_path, timeout_seconds) is None:
            raise _ProbeError("bypassed", "Postfix accepted MAIL without calling the milter")


def _probe_content(
    settings: Settings, placement: Placement, listener: PostfixListener, timeout_seconds: float
) -> ProbeReport:
    with _create_result_file(settings) as (token, result_path):
        with _connect_listener(listener, settings) as client:
            _require_code(client.docmd("MAIL FROM:<>"), 250, "MAIL")
            for recipient in _list_recipients(placement, listener, settings):
                if (reply := client.docmd(f"RCPT TO:<{recipient}>"))[0] == 250:
                    break
            _require_code(reply, 250, "RCPT")
            reply = client.data(_build_message(token, recipient, placement, listener, settings))
        if b"too many hops" in reply[1]:
            raise _ProbeError("bypassed", "Postfix tried to queue it without calling the proxy")
        _require_code(reply, 250, "the message")
        if report := _wait_for_report(result_path, timeout_seconds):
            return report
        detail = (
            f"Postfix answered {_format_reply(reply)}, but nbmilter did not receive it "
            f"within {timeout_seconds:g} s"
        )
        if queue_id := re.search(rb" queued as (\w+)$", reply[1]):
            _delete_from_queue(queue_id[1].decode())
        raise _ProbeError("bypassed", detail)


def _list_recipients(
    placement: Placement, listener: PostfixListener, settings: Settings
) -> list[str]:
    """Return PROBE_RECIPIENT, then alternatives for a Postfix that refuses its domain."""
    hostname, parameters = _get_hostname(listener, settings), listener.parameters
    if placement != "after-queue":
        domains = dict.fromkeys((hostname, parameters.get("mydomain", hostname)))
        return [PROBE_RECIPIENT, *(f"postmaster@{domain}" for domain in domains)]
    is_local = hostname in split_list(parameters.get("mydestination", ""))
    if is_local and parameters.get("local_transport", "").startswith("local"):
        # local(8) discards all mail to this address.
        return [PROBE_RECIPIENT, f"{parameters['double_bounce_sender'].split('@')[0]}@{hostname}"]
    return [PROBE_RECIPIENT]


def _build_message(
    token: str, recipient: str, placement: Placement, listener: PostfixListener, settings: Settings
) -> bytes:
    hostname, date = _get_hostname(listener, settings), formatdate(localtime=True)
    hop_count = 0
    if placement in ("before-queue", "front"):
        hop_count = int(listener.parameters.get("hopcount_limit", _DEFAULT_HOP_LIMIT))
    lines = [
        f"Message-ID: <{PROBE_PREFIX}{token}@{hostname}>",
        *[f"Received: by {hostname}; {date}"] * hop_count,
        f"Date: {date}",
        f"From: nbmilter <postmaster@{hostname}>",
        f"To: <{recipient}>",
        "Subject: nbmilter test message",
        "Auto-Submitted: auto-generated",
        "",
        "`nbmilter doctor` sent this message to check that Postfix passes mail to nbmilter.",
    ]
    return "".join(f"{line}\r\n" for line in lines).encode()


class _ProbeClient(smtplib.SMTP):
    def __init__(self, listener: PostfixListener, hostname: str) -> None:
        self._listener = listener
        address = listener.address
        super().__init__(address.host, address.port, hostname, _SMTP_TIMEOUT_SECONDS)

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        connection = socket.create_connection((host, port), timeout)
        if self._listener.expects_proxy_protocol:
            client = Client(*connection.getsockname()[:2])
            connection.sendall(f"{build_proxy_header(client, port)}\r\n".encode())
        return connection


@contextmanager
def _connect_listener(listener: PostfixListener, settings: Settings) -> Iterator[smtplib.SMTP]:
    with closing(_ProbeClient(listener, _get_hostname(listener, settings))) as client:
        _require_code(client.ehlo(), 250, "EHLO")
        if listener.parameters.get("smtpd_tls_security_level") == "encrypt":
            # The certificate is not for a loopback address, and the probe holds nothing private.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            client.starttls(context=context)
            _require_code(client.ehlo(), 250, "EHLO")
        yield client


@contextmanager
def _create_result_file(settings: Settings) -> Iterator[tuple[str, Path]]:
    token = secrets.token_hex(TOKEN_BYTES)
    path = get_result_path(settings.state_dir, token)
    create_private_file(path)
    try:
        yield token, path
    finally:
        path.unlink(missing_ok=True)


def _wait_for_report(result_path: Path, timeout_seconds: float) -> ProbeReport | None:
    deadline = time.monotonic() + timeout_seconds
    while not (data := result_path.read_bytes()):
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return msgspec.json.decode(data, type=ProbeReport)


def _require_code(reply: tuple[int, bytes], expected_code: int, step: str) -> None:
    if reply[0] != expected_code:
        # Restrictions refuse at RCPT, or with a 5xx before it. 421, 451 and 452 report errors.
        is_refusal = step != "the message" and reply[0] not in (421, 451, 452)
        detail = f"{step} was answered with {_format_reply(reply)}"
        raise _ProbeError("refused" if is_refusal else "failed", detail)


def _delete_from_queue(queue_id: str) -> None:
    """Remove a probe that waits for its content_filter. Only root can."""
    with suppress(PostfixCommandError):
        run_postfix_command("postsuper", "-d", queue_id)


def _get_hostname(listener: PostfixListener, settings: Settings) -> str:
    return listener.parameters.get("myhostname", settings.effective_hostname)


def _format_reply(reply: tuple[int, bytes]) -> str:
    return f"{reply[0]} {reply[1].decode(errors='replace')}"
