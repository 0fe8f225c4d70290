"""The filters that nbmilter is measured against, each as a private instance from Debian's packages.

Call `enter_network_namespace()` first: it re-executes the program with only a loopback interface.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

RSPAMD_HTTP_PORT, REDIS_PORT = 11334, 16379


class FilterResult(NamedTuple):
    score: float  # higher is spammier
    is_spam: bool  # the filter's own verdict under its default settings
    is_quarantined: bool = False  # at or above nbmilter's default quarantine threshold


class SpamFilter(Protocol):
    def train_files(self, label: str, files: Sequence[Path]) -> None: ...
    def score_files(self, files: Sequence[Path]) -> list[FilterResult]: ...


def enter_network_namespace() -> None:
    if os.environ.get("BENCHMARK_ISOLATED"):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    os.environ["BENCHMARK_ISOLATED"] = "1"
    os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.orig_argv[1:]])


@contextmanager
def run_daemon(
    command: Sequence[object], port: int, log_path: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` for the duration of the block, which starts once `port` accepts connections."""
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(
            [str(argument) for argument in command], stdout=log_file, stderr=log_file
        )
    try:
        deadline = time.monotonic() + 90
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start: {log_path.read_text()[-600:]}")
            time.sleep(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


class Bogofilter:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _run_bogofilter(self, flag: str, files: Sequence[Path]) -> str:
        names = "".join(f"{file}\n" for file in files)
        command = ["bogofilter", "-C", "-d", str(self.directory), flag, "-b"]
        return subprocess.run(command, input=names, capture_output=True, text=True).stdout

    def train_files(self, label: str, files: Sequence[Path]) -> None:
        self._run_bogofilter("-s" if label == "spam" else "-n", files)

    def score_files(self, files: Sequence[Path]) -> list[FilterResult]:
        scores = [
            float(line.split()[-1]) for line in self._run_bogofilter("-TT", files).splitlines()
        ]
        return [FilterResult(score, score >= 0.99) for score in scores]


class Rspamd:
    def __init__(self, spam_threshold: float) -> None:
        self.spam_threshold = spam_threshold

    def _post_message(self, endpoint: str, file: Path) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", RSPAMD_HTTP_PORT, timeout=60)
        # Without "bulk", Rspamd skips samples that it already classifies with confidence.
        connection.request("POST", f"/{endpoint}", file.read_bytes(), {"Learn-Type": "bulk"})
        return connection.getresponse().read()

    def train_files(self, label: str, files: Sequence[Path]) -> None:
        replies = [self._post_message(f"learn{label}", file) for file in files]
        # Rspamd rejects messages without tokens.
        learned_count = sum(
            b'"success":true' in reply or b"already learned" in reply for reply in replies
        )
        if learned_count < len(files) // 2:
            raise RuntimeError(f"Rspamd learned {learned_count} of {len(files)}: {replies[-1]!r}")

    def score_files(self, files: Sequence[Path]) -> list[FilterResult]:
        scores = [json.loads(self._post_message("checkv2", file))["score"] for file in files]
        return [FilterResult(score, score > self.spam_threshold) for score in scores]


# Modules that need the network. In the namespace they would only add their timeouts.
RSPAMD_NETWORK_MODULES = """
arc asn bimi dkim dkim_signing dmarc fuzzy_check greylist hfilter mid multimap mx_check
phishing rbl rspamd_update spf url_redirector whitelist history_redis neural replies
"""

RSPAMD_COMMON = """
options {{
  pidfile = "{directory}/rspamd.pid"; filters = "{filters}"; tempdir = "{directory}";
  hs_cache_dir = "{directory}";
  url_tld = "/usr/share/rspamd/effective_tld_names.dat"; words_decay = 600; history_rows = 200;
  classify_headers = ["User-Agent", "X-Mailer", "Content-Type", "X-MimeOLE"];
  dns {{ nameserver = ["{dns_server}"]; timeout = {dns_timeout}s; retransmits = 1; }}
}}
logging {{ type = "console"; level = "error"; }}
worker "controller" {{ bind_socket = "127.0.0.1:{http}"; secure_ip = "127.0.0.1"; }}
worker "rspamd_proxy" {{
  bind_socket = "{directory}/milter.sock mode=0666"; milter = yes; count = 1;
  upstream "local" {{ default = yes; self_scan = yes; }}
}}
"""
RSPAMD_BAYES_ONLY = """
actions { add_header = 0.01; }
group "statistics" { .include "$CONFDIR/scores.d/statistics_group.conf" }
.include "$CONFDIR/statistic.conf"
"""
# Without `check_local`, Rspamd skips these checks for a loopback client.
RSPAMD_SENDER_CHECKS = """
modules { path = "$PLUGINSDIR/spf.lua"; path = "$PLUGINSDIR/dmarc.lua"; }
spf { check_local = true; spf_cache_size = 2k; spf_cache_expire = 1d; }
dkim { check_local = true; dkim_cache_size = 2k; dkim_cache_expire = 1d; }
dmarc { check_local = true; }
group "policies" { .include "$CONFDIR/scores.d/policies_group.conf" }
"""


@contextmanager
def run_rspamd(
    directory: Path, *, use_rules: bool, dns_server: str | None = None
) -> Iterator[list[int]]:
    """Run Rspamd and Redis, and yield their process ids.

    With `use_rules`, the stock offline rules run too; otherwise only Bayes, its fastest
    configuration. `dns_server` adds SPF, DKIM and DMARC.

    The milter listens on a Unix socket, because over TCP it stalls for 44 ms per
    message.
    """
    local_config_directory = directory / "local.d"
    local_config_directory.mkdir()
    (local_config_directory / "classifier-bayes.conf").write_text(
        f'servers = "127.0.0.1:{REDIS_PORT}"; min_learns = 1; min_tokens = 1;'
    )
    for module in RSPAMD_NETWORK_MODULES.split():
        (local_config_directory / f"{module}.conf").write_text("enabled = false;")
    (local_config_directory / "actions.conf").write_text("reject = null; greylist = null;")
    (local_config_directory / "mime_types.conf").write_text("file = [];")
    config = directory / "rspamd.conf"
    config.write_text(
        ('.include "$CONFDIR/common.conf"' if use_rules else RSPAMD_BAYES_ONLY)
        + (RSPAMD_SENDER_CHECKS if dns_server else "")
        + RSPAMD_COMMON.format(
            dns_server=dns_server or "127.0.0.1",
            dns_timeout=1 if dns_server else 0.01,
            directory=directory,
            http=RSPAMD_HTTP_PORT,
            filters="chartable,regexp" if use_rules else "dkim" if dns_server else "",
        )
    )
    shutil.chown(directory, "_rspamd")
    directory.chmod(0o755)
    directory_options = [
        f"--var={name}={directory}" for name in ("LOCAL_CONFDIR", "DBDIR", "RUNDIR", "LOGDIR")
    ]
    redis = [
        "redis-server",
        "--port",
        REDIS_PORT,
        "--bind",
        "127.0.0.1",
        "--save",
        "",
        "--dir",
        directory,
    ]
    scanner = ["rspamd", "-f", "-u", "_rspamd", "-g", "_rspamd", "-c", config, *directory_options]
    with ExitStack() as stack:
        yield [
            stack.enter_context(run_daemon(command, port, directory / "log")).pid
            for command, port in ((redis, REDIS_PORT), (scanner, RSPAMD_HTTP_PORT))
        ]
