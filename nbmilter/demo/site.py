"""A temporary installation for the demo. Results are read from the receiver and the quarantine."""

import http.client
import json
import operator
import smtplib
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from email import message_from_bytes
from email.message import Message
from pathlib import Path

from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Message as MessageHandler
from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

from nbmilter.config.loader import load_settings
from nbmilter.demo.sample import DOMAIN, SAMPLE_COUNTS, generate_sample_message
from nbmilter.errors import UnavailableError
from nbmilter.storage import open_store

_TIMEOUT_SECONDS = 60


class _ReceiverHandler(MessageHandler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Message] = []

    def handle_message(self, message: Message) -> None:
        self.messages.append(message)


class DemoSite:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = directory / "nbmilter.yaml"
        self._handler = _ReceiverHandler()
        self._proxy_port, self._receiver_port, http_port = _find_free_ports(3)
        values = {
            "state_dir": "state",
            "workers": 1,
            "checks": {"enabled": False},  # The demo makes no DNS query.
            "proxy": {"listen": self._proxy_port, "upstream": self._receiver_port},
            "submission": None,
            "http": {"listen": http_port},
        }
        self.config.write_text(json.dumps(values))
        self.settings = load_settings(self.config)
        self.store = open_store(self.settings)

    def train_model(self) -> None:
        arguments = []
        for label, count in SAMPLE_COUNTS.items():
            (self.directory / label).mkdir()
            for index in range(count):
                (self.directory / label / f"{index}.eml").write_bytes(
                    generate_sample_message(label, index)
                )
            arguments += [f"--{label}", str(self.directory / label)]
        result = subprocess.run(
            self._build_command("train", *arguments), capture_output=True, text=True
        )
        if result.returncode:
            raise UnavailableError(f"training failed: {result.stderr}")

    @contextmanager
    def run_daemon(self) -> Iterator[subprocess.Popen[bytes]]:
        receiver = Controller(
            self._handler, "127.0.0.1", self._receiver_port, server_hostname=DOMAIN
        )
        log_path = self.directory / "log"
        with ExitStack() as stack:
            receiver.start()
            stack.callback(receiver.stop)
            output = stack.enter_context(log_path.open("wb"))
            daemon = stack.enter_context(
                subprocess.Popen(self._build_command("serve"), stderr=output)
            )
            stack.callback(daemon.terminate)
            _wait_until(lambda: daemon.poll() is not None or self._is_healthy(), "the daemon")
            if daemon.poll() is not None:
                raise UnavailableError(f"the daemon did not start: {log_path.read_text()}")
            yield daemon

    def send_message(self, content: bytes) -> tuple[str, str, str]:
        """Send `content` through the proxy. Returns its disposition, score and subject."""
        sent = message_from_bytes(content)
        with smtplib.SMTP("127.0.0.1", self._proxy_port, DOMAIN, _TIMEOUT_SECONDS) as client:
            client.sendmail(sent["From"], [sent["To"]], content)
        for message in self._handler.messages:
            if message["Message-ID"] == sent["Message-ID"]:
                disposition = "flagged" if message["X-Spam-Flag"] else "delivered"
                return disposition, message["X-Spam-Score"], sent["Subject"]
        for quarantined in self.store.quarantine.iter_messages():
            if quarantined.message_id == sent["Message-ID"]:
                return "quarantined", str(quarantined.score), sent["Subject"]
        raise UnavailableError(f"{sent['Message-ID']} is neither delivered nor quarantined")

    def report_spam(self, content: bytes) -> None:
        """Drop a message into feedback/spam, and wait for the new model."""
        model_path = self.settings.model_path
        previous_mtime = model_path.stat().st_mtime_ns
        (self.settings.state_dir / "feedback" / "spam" / "reported.eml").write_bytes(content)
        _wait_until(lambda: model_path.stat().st_mtime_ns != previous_mtime, "the new model")

    def _is_healthy(self) -> bool:
        """Return whether the daemon's /healthz answers with 200."""
        address = self.settings.http.listen
        connection = http.client.HTTPConnection(address.host, address.port, _TIMEOUT_SECONDS)
        try:
            with closing(connection):
                connection.request("GET", "/healthz")
                return connection.getresponse().status == http.client.OK
        except OSError:
            return False

    def _build_command(self, command: str, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "nbmilter", command, "--config", str(self.config), *arguments]


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _wait_until(predicate: Callable[[], bool], description: str) -> None:
    retrying = Retrying(
        retry=retry_if_result(operator.not_),
        stop=stop_after_delay(_TIMEOUT_SECONDS),
        wait=wait_fixed(0.05),
    )
    try:
        retrying(predicate)
    except RetryError:
        raise UnavailableError(
            f"timed out after {_TIMEOUT_SECONDS} s waiting for {description}"
        ) from None
