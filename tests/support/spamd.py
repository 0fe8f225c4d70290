"""Real spamd clients: Debian's spamc, and the Exim that scripts/unpack-exim provides."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

from tests.support.basics import SYSTEM_PATH, require_program
from tests.support.mail import RECIPIENT, SENDER

EXIM_ROOT = Path("/var/tmp/nbmilter-exim")
_EXIM_CONFIG = """\
keep_environment =
helo_lookup_domains =
tls_advertise_hosts =
primary_hostname = mx.example.test
spool_directory = {directory}/spool
log_file_path = {directory}/%slog
spamd_address = {address}
smtp_accept_max_per_connection = 0
smtp_accept_max_nonmail = 1000000
acl_smtp_rcpt = accept
acl_smtp_data = check_data
begin acl
check_data:
  deny   spam = nobody
         message = RESULT spam $spam_score
  accept spam = nobody:true
         message = RESULT clean $spam_score
"""


def run_spamc(address, *arguments, content=b""):
    """`address` is a port on 127.0.0.1, or the path of a Unix socket. Errors are not hidden."""
    target = ["-U", address] if isinstance(address, Path) else ["-d", "127.0.0.1", "-p", address]
    command = [require_program("spamc"), "-F", os.devnull, "-x", "-s", 50_000_000, *target]
    command = list(map(str, [*command, *arguments]))
    return subprocess.run(command, input=content, capture_output=True, timeout=60)


def scan_with_exim(directory, address, messages, *, client="192.0.2.7", recipient=RECIPIENT):
    """Return whether each of `messages` is spam and its score, by Exim's DATA ACL.

    `exim -bh` runs an SMTP session on standard input as if from `client`, and delivers nothing.
    """
    program = require_program("exim4", root=True, path=EXIM_ROOT / "usr/sbin")
    config = directory / "exim.conf"
    spamd_address = address if isinstance(address, Path) else f"127.0.0.1 {address}"
    config.write_text(_EXIM_CONFIG.format(directory=directory, address=spamd_address))
    config.chmod(0o644)
    session = [b"HELO client.test\r\n"]
    for content in messages:
        lines = re.sub(rb"(?m)^\.", b"..", content.replace(b"\r\n", b"\n").removesuffix(b"\n"))
        session += [
            f"MAIL FROM:<{SENDER}>\r\nRCPT TO:<{recipient}>\r\nDATA\r\n".encode(),
            lines.replace(b"\n", b"\r\n") + b"\r\n.\r\n",
        ]
    architecture = sysconfig.get_config_var("MULTIARCH")
    libraries = f"{EXIM_ROOT}/usr/lib/{architecture}:{EXIM_ROOT}/usr/lib"
    # Exim needs its own account, which exists only in this private mount namespace.
    (directory / "group").write_text("root:x:0:\nDebian-exim:x:65534:\n")
    (directory / "passwd").write_text(
        "root:x:0:0::/:/bin/sh\nDebian-exim:x:65534:65534::/:/bin/false\n"
    )
    script = 'mount -B "$0/passwd" /etc/passwd && mount -B "$0/group" /etc/group && exec "$@"'
    process = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, directory, program, "-C", config, "-bh", client],
        input=b"".join([*session, b"QUIT\r\n"]),
        env={"PATH": SYSTEM_PATH, "LD_LIBRARY_PATH": libraries},
        capture_output=True,
        timeout=600,
    )
    results = re.findall(rb"(?m)^\d{3} RESULT (spam|clean) ([\d.]+)", process.stdout)
    assert len(results) == len(messages), (process.stdout[-1000:], process.stderr[-2000:])
    return [(verdict == b"spam", float(score)) for verdict, score in results]
