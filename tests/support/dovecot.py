"""A private Dovecot: the host's 2.3, or 2.4 in the chroot that scripts/unpack-dovecot creates."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from nbmilter.dovecot.files import build_dovecot_files
from tests.support.basics import find_free_port, require_program, wait_until

DOVECOT_2_4_ROOT = "/var/tmp/nbmilter-dovecot-2.4"
MAIL_USER, SERVICE_USER = "mail", "daemon"
PASSWORD = "secret"

_VERSION_CONFIGS = {
    "2.3": """
disable_plaintext_auth = no
mail_location = maildir:~/Maildir
passdb {{
  driver = static
  args = password={password}
}}
userdb {{
  driver = static
  args = uid=mail gid=mail home={home}/mail/%u
}}
""",
    "2.4": """dovecot_config_version = 2.4.0
dovecot_storage_version = 2.4.0
auth_allow_cleartext = yes
mail_driver = maildir
mail_path = ~/Maildir
passdb static {{
  password = {password}
}}
userdb static {{
  fields {{
    uid = mail
    gid = mail
    home = {home}/mail/%{{user}}
  }}
}}
""",
}
_COMMON_CONFIG = """
base_dir = {home}/run
state_dir = {home}/run
log_path = {home}/log
listen = 127.0.0.1
protocols = imap lmtp
ssl = no
first_valid_uid = 1
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {imap}
  }}
}}
service anvil {{
  chroot =
}}
service lmtp {{
  inet_listener lmtp {{
    port = {lmtp}
  }}
}}
namespace inbox {{
  inbox = yes
  separator = /
  mailbox Poistetut {{
    special_use = \\Trash
  }}
  mailbox Archives {{
    special_use = \\Trash
  }}
  mailbox Gemt {{
    special_use = \\Archive
  }}
  mailbox Rusl {{
    special_use = \\Junk
  }}
}}
!include {home}/conf.d/95-nbmilter.conf
"""
# The mounts exist only in the process's own mount namespace.
_CHROOT_SCRIPT = """
set -e
root=$1
shift
for directory in /dev /etc /tmp; do mount --rbind "$directory" "$root$directory"; done
exec chroot "$root" "$@"
"""


@contextmanager
def install_dovecot_files(version):
    """Yield a temporary directory with the shipped files for `version`, and a reports directory."""
    require_program("dovecot", root=True)
    with tempfile.TemporaryDirectory(prefix="dovecot-", dir="/tmp") as name:
        home = Path(name)
        home.chmod(0o755)
        for file in build_dovecot_files(
            version,
            config_directory=home,
            reports_directory=home / "state-reports",
            tmpfiles_directory=home,
        ):
            file.path.parent.mkdir(exist_ok=True)
            file.path.write_text(file.content)
            file.path.chmod(file.mode)
        tmpfiles_line = (home / "nbmilter-reports.conf").read_text().splitlines()[-1]
        _, reports_directory, mode, *_ = tmpfiles_line.split()
        Path(reports_directory).mkdir()
        shutil.chown(reports_directory, SERVICE_USER, SERVICE_USER)
        Path(reports_directory).chmod(int(mode, 8))
        yield home


def _build_command(version, program):
    if version == "2.3":
        return [require_program(program)]
    require_program(f"{DOVECOT_2_4_ROOT}/usr/sbin/dovecot")
    return ["unshare", "--mount", "sh", "-c", _CHROOT_SCRIPT, "sh", DOVECOT_2_4_ROOT, program]


@contextmanager
def run_dovecot(version, home, extra_config=""):
    """Run Dovecot with the files in `home`, and yield its ports by protocol."""
    ports = {"imap": find_free_port(), "lmtp": find_free_port()}
    config = home / "dovecot.conf"
    template = _VERSION_CONFIGS[version] + _COMMON_CONFIG
    config.write_text(template.format(home=home, password=PASSWORD, **ports) + extra_config)
    (home / "mail").mkdir()
    shutil.chown(home / "mail", MAIL_USER, MAIL_USER)
    dovecot_command = _build_command(version, "dovecot")
    assert subprocess.check_output([*dovecot_command, "--version"], text=True).startswith(version)
    sievec_command = _build_command(version, "sievec")
    subprocess.run([*sievec_command, "-c", config, home / "nbmilter"], check=True)
    server = subprocess.Popen([*dovecot_command, "-F", "-c", config])

    def is_listening():
        assert server.poll() is None, "Dovecot exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["imap"])) == 0

    try:
        wait_until(is_listening, "Dovecot")
        yield ports
    finally:
        server.terminate()
        server.wait()
