"""A test installation: a settings file, the command line and the daemon."""

import atexit
import functools
import json
import os
import shutil
import signal
import smtplib
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from nbmilter.cli import root_command
from nbmilter.config.loader import load_settings
from tests.support.basics import find_free_port, wait_until
from tests.support.mail import RECIPIENT, SENDER, write_sample_messages
from tests.support.notify_socket import NotifySocket


@functools.cache
def _create_trained_site(ham_count, spam_count):
    """Train one site for each pair of counts, whose state the tests of this process copy."""
    site = Site(Path(tempfile.mkdtemp(prefix="trained-site-")))
    atexit.register(shutil.rmtree, site.directory)
    ham_directory = write_sample_messages(site.directory / "ham", "ham", ham_count)
    spam_directory = write_sample_messages(site.directory / "spam", "spam", spam_count)
    site.run("train", "--ham", ham_directory, "--spam", spam_directory)
    return site


class Site:
    def __init__(self, directory, **settings):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.config = directory / "nbmilter.yaml"
        self.state_dir = directory / "state"
        self.port, self.upstream_port, self.http_port = (
            find_free_port(),
            find_free_port(),
            find_free_port(),
        )
        self.process = None
        self.notify_socket = None
        self.values = {
            "state_dir": str(self.state_dir),
            "workers": 1,
            # A test that enables the checks still sends no query off loopback.
            "checks": {"enabled": False, "resolver": f"127.0.0.1:{find_free_port()}"},
            "proxy": {"listen": self.port, "upstream": self.upstream_port},
            "submission": None,
            "http": {"listen": self.http_port},
        }
        self.configure(**settings)

    def configure(self, **settings):
        """Change top-level keys. A mapping is merged into the existing one."""
        for key, value in settings.items():
            old_value = self.values.get(key)
            is_merged = isinstance(old_value, dict) and isinstance(value, dict)
            self.values[key] = old_value | value if is_merged else value
        self.config.write_text(json.dumps(self.values, indent=1))

    @property
    def settings(self):
        return load_settings(self.config)

    def build_command(self, *arguments):
        full_arguments = [*arguments, "--config", self.config]
        return [sys.executable, "-m", "nbmilter", *map(str, full_arguments)]

    def run(self, *arguments, check=True, input=None):
        """Run a command in this process, and return a CompletedProcess with text output.

        This replaces sys.stdout meanwhile, so use `run_subprocess` from concurrent threads.
        """
        assert arguments[0] != "serve", "the daemon forks: use start() or run_subprocess()"
        arguments = [*map(str, arguments), "--config", str(self.config)]
        result = CliRunner().invoke(root_command, arguments, input, catch_exceptions=False)
        assert not check or result.exit_code == 0, result.stderr
        stdout = result.stdout_bytes.decode(errors="replace")  # `stdout` would convert CRLF.
        return subprocess.CompletedProcess(arguments, result.exit_code, stdout, result.stderr)

    def run_subprocess(self, *arguments, check=True, input=None):
        """Like `run`, for tests that involve forking, signals, threads or an event loop."""
        command = self.build_command(*arguments)
        process = subprocess.run(command, capture_output=True, input=input or b"")
        process.stdout = process.stdout.decode(errors="replace")
        process.stderr = process.stderr.decode()
        assert "Traceback" not in process.stderr, process.stderr
        assert not check or process.returncode == 0, process.stderr
        return process

    def run_json(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--json").stdout.splitlines()]

    def train(self, ham_count=600, spam_count=300):
        """Train on sample mail. The default counts are sufficient to quarantine its spam."""
        template = _create_trained_site(ham_count, spam_count)
        if self.values.get("store") or self.settings.state_dir.exists():
            self.run(
                "train", "--ham", template.directory / "ham", "--spam", template.directory / "spam"
            )
        else:
            shutil.copytree(template.state_dir, self.settings.state_dir)
            self.run("train")  # Refits only if this site's model settings differ.

    def list_quarantined(self):
        return self.run_json("quarantine", "list")

    def start(self, env=os.environ, **popen_options):
        """Start the daemon, and wait for READY=1 on NOTIFY_SOCKET."""
        self._close_notify_socket()
        self.notify_socket = NotifySocket()
        env = env | {"NOTIFY_SOCKET": self.notify_socket.address}
        self.process = self.spawn_daemon(env, **popen_options)
        wait_until(
            lambda: "READY=1" in self.notify_socket.states or self.process.poll() is not None,
            "the daemon",
            timeout=60,
        )
        assert self.process.poll() is None, self.read_log()
        return self

    def spawn_daemon(self, env, **popen_options):
        with (self.directory / "log").open("ab") as log:
            command = self.build_command("serve")
            return subprocess.Popen(command, stderr=log, env=env, **popen_options)

    def stop(self):
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                self.process.kill()
                self.process = None
        self._close_notify_socket()

    def _close_notify_socket(self):
        if self.notify_socket:
            self.notify_socket.close()
            self.notify_socket = None

    def reload(self, **settings):
        """Change `settings`, and wait until the supervisor has loaded them."""
        self.configure(**settings)
        self.process.send_signal(signal.SIGHUP)
        # WATCHDOG=1 ends each iteration of the supervisor's loop. The first that arrives may be
        # from an iteration that began before the signal.
        states = self.notify_socket.states
        expected_count = states.count("WATCHDOG=1") + 2
        wait_until(lambda: states.count("WATCHDOG=1") >= expected_count, "the reload")
        assert self.get_metric("nbmilter_reload_failed") == 0, self.read_log()

    def list_child_pids(self):
        """Return the PID of the services process, followed by those of the workers."""
        pid = self.process.pid
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def read_log(self):
        path = self.directory / "log"
        return path.read_text() if path.exists() else ""

    def http_get(self, path):
        with urllib.request.urlopen(
            f"http://127.0.0.1:{self.http_port}{path}", timeout=30
        ) as response:
            return response.read().decode()

    def get_metric(self, name, **labels):
        for family in text_string_to_metric_families(self.http_get("/metrics")):
            for sample in family.samples:
                if sample.name == name and sample.labels == labels:
                    return sample.value
        return None

    def send(self, content, recipients=(RECIPIENT,), sender=SENDER):
        """Send directly to the proxy. Raises smtplib's errors."""
        with smtplib.SMTP("127.0.0.1", self.port, "client.test", timeout=60) as client:
            return client.sendmail(sender, list(recipients), content)
