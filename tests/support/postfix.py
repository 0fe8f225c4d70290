"""A private Postfix in a temporary directory. Needs root.

Mail for example.test is delivered to one Maildir, and all other mail is discarded. Only
127.0.0.1 is in mynetworks, so a client bound to 127.0.0.2 is untrusted.
"""

import fcntl
import os
import pwd
import shutil
import stat
import subprocess
import tempfile
import time
from pathlib import Path

_SERVICES = """\
pickup   unix       n - n 60    1 pickup
cleanup  unix       n - n -     0 cleanup
qmgr     unix       n - n 300   1 qmgr
tlsmgr   unix       - - n 1000? 1 tlsmgr
rewrite  unix       - - n -     - trivial-rewrite
bounce   unix       - - n -     0 bounce
defer    unix       - - n -     0 bounce
trace    unix       - - n -     0 bounce
verify   unix       - - n -     1 verify
flush    unix       n - n 1000? 0 flush
proxymap unix       - - n -     - proxymap
smtp     unix       - - n -     - smtp
showq    unix       n - n -     - showq
error    unix       - - n -     - error
retry    unix       - - n -     - error
discard  unix       - - n -     - discard
virtual  unix       - n n -     - virtual
anvil    unix       - - n -     1 anvil
scache   unix       - - n -     1 scache
postlog  unix-dgram n - n -     1 postlogd
"""
# Subdirectories of queue_directory: owner, group and mode, as `postfix check` creates them.
_PRIVATE_NAMES = "active bounce corrupt defer deferred flush hold incoming private saved trace"
_QUEUE_LAYOUT = dict.fromkeys(_PRIVATE_NAMES.split(), ("postfix", "root", 0o700)) | {
    "maildrop": ("postfix", "postdrop", 0o730),
    "public": ("postfix", "postdrop", 0o710),
    "pid": ("root", "root", 0o755),
}
_QUEUES = ("maildrop", "incoming", "active", "deferred", "hold")
# Pickup, retry, filtering and bounce, each followed by a move into `active`.
_MAX_QUEUE_MOVES = 8


def _contains_message(queue):
    for directory, _, names in os.walk(queue):
        for name in names:
            try:
                # Postfix sets the execute bit when a queue file is complete.
                if Path(directory, name).stat().st_mode & stat.S_IXUSR:
                    return True
            except FileNotFoundError:
                return True  # The file may have moved to another queue.
    return False


def format_smtpd_service(port, **options):
    lines = [f"  -o {{ {name} = {value} }}\n" for name, value in options.items()]
    return f"127.0.0.1:{port} inet n - n - - smtpd\n{''.join(lines)}"


def split_config(config_text):
    """Split the output of `nbmilter postfix-config` into its main.cf and master.cf parts."""
    main_cf, _, master_cf = config_text.partition("# master.cf\n")
    return main_cf, master_cf


class Postfix:
    def __init__(self, main_cf="", master_cf=""):
        # Not under pytest's directory, whose parents the unprivileged daemons can't enter.
        self.root = root = Path(tempfile.mkdtemp(prefix="postfix-", dir="/tmp"))
        self.config_dir = root / "etc"
        self.maildir = root / "mail" / "inbox"
        for name in ("", "etc", "queue", "data", "mail"):
            (root / name).mkdir(exist_ok=True)
            (root / name).chmod(0o755)
        owner = pwd.getpwnam("nobody")
        # After a stop in mid-message, postsuper logs as this user, and fails the start if it can't.
        (root / "maillog").touch()
        for name in ("data", "maillog"):
            shutil.chown(root / name, "postfix")
        os.chown(root / "mail", owner.pw_uid, owner.pw_gid)
        self._default_main_cf = f"""\
compatibility_level = 3.6
queue_directory = {root}/queue
data_directory = {root}/data
maillog_file = {root}/maillog
maillog_file_prefixes = {root}
myhostname = mx.example.test
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
mynetworks = 127.0.0.1/32
mydestination =
alias_maps =
alias_database =
local_recipient_maps =
smtpd_peername_lookup = no
smtp_dns_support_level = disabled
in_flow_delay = 0s
smtpd_error_sleep_time = 0s
default_transport = discard:not delivered outside the test
virtual_mailbox_domains = example.test
virtual_mailbox_base = {root}/mail
virtual_mailbox_maps = static:inbox/
virtual_mailbox_limit = 0
virtual_uid_maps = static:{owner.pw_uid}
virtual_gid_maps = static:{owner.pw_gid}
"""
        self.configure(main_cf, master_cf)

    def configure(self, main_cf, master_cf):
        """A parameter in `main_cf` or a service in `master_cf` replaces its default."""
        overridden_names = {line.partition(" =")[0] for line in main_cf.splitlines()}
        default_lines = (
            line
            for line in self._default_main_cf.splitlines(True)
            if line.split()[0] not in overridden_names
        )
        overridden_services = {
            line.split()[0] for line in master_cf.splitlines() if " unix " in line
        }
        services = (
            line
            for line in _SERVICES.splitlines(True)
            if line.split()[0] not in overridden_services
        )
        mtime = time.time() - 60  # Postfix delays reading a recently modified file.
        for name, text in (
            ("main.cf", "".join(default_lines) + main_cf),
            ("master.cf", "".join(services) + master_cf),
        ):
            path = self.config_dir / name
            path.write_text(text)
            path.chmod(0o644)
            os.utime(path, (mtime, mtime))

    def __enter__(self):
        queue_directory = self.root / "queue"
        for name, (user, group, mode) in _QUEUE_LAYOUT.items():
            (path := queue_directory / name).mkdir(exist_ok=True)
            shutil.chown(path, user, group)
            path.chmod(mode)
        # Skips `postfix check`, which takes most of a start. It is not needed on an empty queue.
        (queue_directory / "quick-start").touch()
        self.run("postfix", "start")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.root, ignore_errors=True)

    def run(self, program, *arguments, check=True, include_stderr=False):
        command = [f"/usr/sbin/{program}", "-c", self.config_dir, *arguments]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stderr + self.read_log()
        return process.stdout + (process.stderr if include_stderr else "")

    def stop(self):
        """Like `postfix stop`, which however polls for the exit only once a second."""
        self.run("postfix", "abort", check=False)
        with (self.root / "queue/pid/master.pid").open() as pid_file:
            fcntl.flock(pid_file, fcntl.LOCK_EX)  # The master process locks it until it exits.

    def restart(self):
        self.stop()
        self.run("postfix", "start")

    def read_log(self):
        path = self.root / "maillog"
        return path.read_text(errors="replace") if path.exists() else ""

    def has_queued_mail(self):
        # A listing, even postqueue's, can miss a message that moves between queues meanwhile.
        # Each move can affect only one listing, so one more listing than moves is sufficient.
        queues = [self.root / "queue" / name for name in _QUEUES]
        return any(
            _contains_message(queue) for _ in range(_MAX_QUEUE_MOVES + 1) for queue in queues
        )

    def read_messages(self):
        """Return the delivered messages, with LF line endings, in arbitrary order."""
        return [file.read_bytes() for file in self.maildir.glob("new/*")]

    def wait_for_mail(self, count=1, timeout=60):
        deadline = time.monotonic() + timeout
        while len(list(self.maildir.glob("new/*"))) < count:
            assert time.monotonic() < deadline, (
                f"expected {count} message(s):\n{self.read_log()[-3000:]}"
            )
            time.sleep(0.02)
        return self.read_messages()

    def empty_maildir(self):
        for file in self.maildir.glob("new/*"):
            file.unlink()
